"""The C core: one extension module for each subject. Private; the stubs give their types."""
