"""`lanework profile`: finds the steps of an unmodified training script, and captures and measures one."""
