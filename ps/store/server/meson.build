sources += files(
  'chunk.c', 'client.c', 'context.c', 'cursor.c', 'cut.c', 'errand.c', 'errand_io.c',
  'explain.c', 'plan.c', 'post.c', 'report.c', 'round.c', 'server.c', 'state.c', 'version.c',
)
