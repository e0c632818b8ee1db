"""Tracing, and the forms of loops that each backend compiles well."""
