"""The Step, and recording a real one as a tape that is safe to replay."""
