"""The fork's own code. Each package imports only those before it in docs/maintaining.md, and upstream's hooks call it."""
