"""Reads users' files, checks them, and prepares them as the Parquet that a host trains on."""
