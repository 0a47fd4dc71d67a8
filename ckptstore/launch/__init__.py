"""Recording scripts that know nothing of ckptstore."""
