/* The safetensors reader. An input is a header, a line end and the data; the length that begins the
 * file is added. With no line end, it is the whole file. */
#include "src/safetensors/safetensors.h"
#include "tests/fuzz/fuzz.h"

bool fuzz_one(const uint8_t *data, size_t bytes)
{
    struct sv_buffer file = { 0 };
    const uint8_t *end = data + bytes, *line_end = memchr(data, '\n', bytes);
    if (line_end != NULL) {
        uint64_t header_bytes = (uint64_t)(line_end - data);
        fuzz_append(&file, &header_bytes, sizeof(header_bytes));
        fuzz_append(&file, data, header_bytes);
        data = line_end + 1;
    }
    fuzz_append(&file, data, (size_t)(end - data));
    fuzz_write_file(fuzz_path("file"), bytes > 0 ? sv_buffer_data(&file) : "",
                    sv_buffer_bytes(&file));
    sv_buffer_free(&file);

    struct sv_safetensors read;
    if (sv_safetensors_open(fuzz_path("file"), &read) != SV_OK)
        return false;
    for (size_t i = 0; i < read.count; i++) {
        const struct sv_safetensor *each = &read.tensors[i];
        uint64_t offset = (uintptr_t)each->data - (uintptr_t)read.map;
        fuzz_assert(sv_range_fits(offset, each->bytes, read.map_bytes));
        uint64_t shape_bytes = sv_dtype_size(each->dtype);
        for (int axis = 0; axis < each->axes; axis++)
            shape_bytes *= each->shape[axis];
        fuzz_assert(shape_bytes == each->bytes);
    }
    sv_safetensors_close(&read);
    return true;
}

void fuzz_write_seeds(void)
{
    struct sv_buffer input = { 0 };
    fuzz_print(&input, "{'__metadata__':{'format':'pt'},"
                       "'w':{'dtype':'F32','shape':[2,2],'data_offsets':[0,16]},"
                       "'empty':{'dtype':'I64','shape':[0,3],'data_offsets':[16,16]},"
                       "'scalar':{'dtype':'BF16','shape':[],'data_offsets':[16,18]}}\n"
                       "0123456789abcdefgh");
    fuzz_seed("three", FUZZ_TAKEN, &input);
    fuzz_append(&input, "\2\0\0\0\0\0\0\0{}", 10);
    fuzz_seed("none", FUZZ_TAKEN, &input);
}
