/* Placing devices by an NCCL topology file, which cloud vendors supply for virtual machines that
 * hide the PCI tree. <cpu numaid> elements hold nested <pci busid> elements; the rest is ignored.
 */
#include <errno.h>
#include <expat.h>
#include <stdio.h>
#include <string.h>

#include "src/base/error.h"
#include "src/base/parse.h"
#include "src/topo/topo.h"

struct reader {
    struct sv_topo *topo;
    XML_Parser parser;
    struct sv_topo_place place; /* of the innermost open <pci> */
    bool in_system;
    int status;
};

static const char *attribute(const char **attributes, const char *name)
{
    for (; attributes[0] != NULL; attributes += 2) {
        if (strcmp(attributes[0], name) == 0)
            return attributes[1];
    }
    return "";
}

/* A file may list a card by its first function alone. */
static void place_device(struct sv_topo_device *device, uint64_t address,
                         const struct sv_topo_place *place)
{
    bool same_card = sv_pci_slot(device->address) == sv_pci_slot(address);
    if (device->address == address || (same_card && device->in_file.path[0] == '\0'))
        device->in_file = *place;
}

/* The file has one element for a switch, where sysfs has an upstream port and a downstream port.
 * Two components for each element make the same rules fit both. */
static int enter_pci(struct reader *reader, const char *bus_id)
{
    size_t length;
    bus_id = sv_trim(bus_id, &length);
    uint64_t address = sv_pci_parse(bus_id, length);
    if (address == SV_PCI_NONE)
        return sv_fail(SV_EINVAL, "busid \"%s\" is not a PCI address such as 0000:3b:00.0", bus_id);
    char text[SV_PCI_TEXT_BYTES], *path = reader->place.path;
    size_t used = strlen(path), room = sizeof reader->place.path - used;
    sv_pci_format(address, text);
    if ((size_t)snprintf(path + used, room, "/%s/%s", text, text) >= room)
        return sv_fail(SV_EINVAL, "<pci> elements are nested more deeply than in any machine");

    for (size_t i = 0; i < reader->topo->gpu_count; i++)
        place_device(&reader->topo->gpus[i].device, address, &reader->place);
    for (size_t i = 0; i < reader->topo->nic_count; i++)
        place_device(&reader->topo->nics[i].device, address, &reader->place);
    return SV_OK;
}

static void XMLCALL on_start(void *context, const char *name, const char **attributes)
{
    struct reader *reader = context;
    if (!reader->in_system && strcmp(name, "system") != 0)
        reader->status = sv_fail(SV_EINVAL, "it starts with <%s>, not with NCCL's <system>", name);
    else if (strcmp(name, "cpu") == 0)
        reader->status = sv_parse_int("numaid", attribute(attributes, "numaid"), -1,
                                      SV_TOPO_MAX_NODES - 1, &reader->place.numa);
    else if (strcmp(name, "pci") == 0)
        reader->status = enter_pci(reader, attribute(attributes, "busid"));
    reader->in_system = true;
    if (reader->status != SV_OK)
        XML_StopParser(reader->parser, XML_FALSE);
}

static void XMLCALL on_end(void *context, const char *name)
{
    struct reader *reader = context;
    if (reader->status != SV_OK || strcmp(name, "pci") != 0)
        return;
    *strrchr(reader->place.path, '/') = '\0';
    *strrchr(reader->place.path, '/') = '\0';
}

static int parse(struct reader *reader, FILE *file)
{
    XML_SetUserData(reader->parser, reader);
    XML_SetElementHandler(reader->parser, on_start, on_end);
    for (bool last = false; !last;) {
        char chunk[BUFSIZ];
        size_t bytes = fread(chunk, 1, sizeof chunk, file);
        if (ferror(file))
            return sv_fail_errno(errno, "reading failed");
        last = bytes < sizeof chunk;
        if (XML_Parse(reader->parser, chunk, (int)bytes, last) != XML_STATUS_OK) {
            if (reader->status == SV_OK)
                reader->status = sv_fail(SV_EINVAL, "bad XML: %s",
                                         XML_ErrorString(XML_GetErrorCode(reader->parser)));
            return sv_fail_within("line %lu",
                                  (unsigned long)XML_GetCurrentLineNumber(reader->parser));
        }
    }
    return SV_OK;
}

int sv_topo_read_file(struct sv_topo *topo, const char *path)
{
    FILE *file = fopen(path, "re");
    if (file == NULL)
        return sv_fail_errno(errno, "cannot open the topology file %s", path);
    struct reader reader = { .topo = topo, .parser = XML_ParserCreate(NULL), .place.numa = -1 };
    int rc = reader.parser != NULL ? parse(&reader, file) : sv_fail_memory();
    XML_ParserFree(reader.parser);
    fclose(file);
    return rc == SV_OK ? SV_OK : sv_fail_within("topology file %s", path);
}
