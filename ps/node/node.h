/* Opening, closing and recovering a worker or a server, which only wires their modules together.
 * Most of this folder's calls are public; these few are for `shardvan doctor`. */
#ifndef SV_PS_NODE_NODE_H
#define SV_PS_NODE_NODE_H

#include <shardvan/node.h>

#include "ps/peer/peer.h"

/* As sv_node_open, but a server that no van leads to fails only the tasks that need it. */
int sv_node_open_partly(const struct sv_node_opts *opts, struct sv_node **node_p);

const struct sv_member *sv_node_member(const struct sv_node *node);

/* The link to a server as sv_link_describe gives it, or "none" if none has been tried. */
void sv_node_describe_link(struct sv_node *node, int server, char *text, size_t room);

#endif
