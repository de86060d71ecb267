"""The syntax of the .bn language: spans, faults, the parser and the printer."""
