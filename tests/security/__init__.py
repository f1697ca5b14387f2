"""Secrets, TLS, and traffic from outside the job."""
