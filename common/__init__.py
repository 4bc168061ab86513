"""Code that several of Megalith's packages need, though none may import another.

Its one source is `common/` in the repository. Each package that uses it has a link to that folder, named `_common`,
and its wheel gets a copy. So these modules import each other only relatively.

This file imports nothing, so that a package depends only on the libraries of the modules that it uses. Reading a
text file needs xopen, and reading Parquet needs pyarrow. Everything else needs only the standard library.
"""
