"""MCTM: an encoder of (subject, predicate, object) events, which plugs in as an embedder."""
