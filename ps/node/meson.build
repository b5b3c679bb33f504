sources += files('embedded.c', 'node.c', 'recovery.c', 'report.c')
