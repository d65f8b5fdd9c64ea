"""The checks behind a posterior's verdict that both routes share."""
