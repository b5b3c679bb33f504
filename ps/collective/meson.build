sources += files('acquire.c', 'board.c', 'bounce.c', 'call.c', 'echo.c', 'enqueue.c', 'exchange.c',
  'group.c', 'hosts.c', 'local.c', 'match.c', 'message.c', 'message_graph.c', 'messages.c',
  'model.c', 'offer.c', 'offered.c', 'opening.c', 'ordered.c', 'pipeline.c', 'post.c', 'recipes.c',
  'script.c', 'segments.c', 'subsets.c', 'watchdog.c')
