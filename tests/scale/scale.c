/* The program behind scripts/scale, which describes it. */
#include "tests/scale/scale.h"

#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    bool (*run)(const char *van);
} trials[] = { { "large", try_large },
               { "many", try_many },
               { "nodes", try_nodes },
               { "soak", try_soak },
               { "idle", try_idle } };

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (size_t i = 0; argc == 3 && i < sizeof(trials) / sizeof(trials[0]); i++) {
        if (strcmp(argv[1], trials[i].name) != 0)
            continue;
        printf("%s over %s\n", argv[1], argv[2]);
        bool passed = trials[i].run(argv[2]);
        puts(passed ? "  passed" : "  FAILED");
        return !passed;
    }
    fprintf(stderr, "usage: %s large|many|nodes|soak|idle VAN\n", argv[0]);
    return 2;
}
