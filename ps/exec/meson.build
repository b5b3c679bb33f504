sources += files('block.c', 'chunk.c', 'cursor.c', 'cut.c', 'plan.c')
