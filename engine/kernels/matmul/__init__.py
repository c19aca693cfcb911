"""Rules that give cuBLAS larger and better aligned matrix products. They put in only ATen operations."""
