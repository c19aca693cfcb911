"""Numbers derived from measurements. No torch, so that pages and reports can use them."""
