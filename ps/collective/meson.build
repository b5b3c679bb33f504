sources += files('collective.c', 'echo.c', 'group.c')
