"""Code that several of Megalith's packages need, though none may import another.

Its one source is `common/` in the repository. Each package that uses it has a link to that folder, named `_common`,
and its wheel gets a copy. So these modules import each other only relatively.
"""
