sources += files('acquire.c', 'echo.c', 'group.c', 'recipes.c')
