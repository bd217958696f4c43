"""The GBNF checker, and the compilers of schemas and regexes. Pure: nothing here knows a model."""
