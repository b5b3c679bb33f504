sources += files('format.c', 'output.c', 'read.c', 'write.c')
