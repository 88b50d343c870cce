"""The commands, one a file. Each imports the library only once its options are parsed."""
