"""The intermediate representation: typed, immutable graphs in A-normal form."""
