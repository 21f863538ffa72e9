"""One file for each library, or each family of them. The parent package says how to write a case."""
