sources += files('acquire.c', 'echo.c', 'exchange.c', 'group.c', 'hosts.c', 'match.c',
  'pipeline.c', 'recipes.c', 'segments.c', 'staged.c', 'turns.c')
sources += files('bounce.c', 'message.c', 'message_graph.c', 'messages.c')
