/* Walking through a cell in extents, whose size may differ from one to the next. */
#include "ps/exec/internal.h"

struct sv_extent sv_cell_next(const struct sv_cell *cell, uint64_t elements)
{
    uint64_t run = sv_min(cell->run - cell->at_column, elements);
    if (run < cell->run)
        return (struct sv_extent){ .rows = 1, .run = run };
    uint64_t rows_left = cell->sizes[cell->row_axis] - cell->at_row;
    return (struct sv_extent){ .rows = sv_min(rows_left, elements / run), .run = run };
}

uint64_t sv_cell_offset(const struct sv_cell *cell, const struct sv_site *site)
{
    uint64_t offset = site->offset + cell->at_column * sv_dtype_size(site->dtype) +
                      cell->at_row * site->strides[cell->row_axis];
    uint64_t plane = cell->at_plane;
    for (uint64_t axis = SV_MAX_AXES; axis-- > 0 && plane > 0;) {
        if (axis != cell->row_axis) {
            offset += plane % cell->sizes[axis] * site->strides[axis];
            plane /= cell->sizes[axis];
        }
    }
    return offset;
}

bool sv_cell_advance(struct sv_cell *cell, struct sv_extent extent)
{
    cell->at_column = (cell->at_column + extent.run) % cell->run;
    if (cell->at_column == 0)
        cell->at_row = (cell->at_row + extent.rows) % cell->sizes[cell->row_axis];
    return cell->at_column == 0 && cell->at_row == 0 && ++cell->at_plane == cell->planes;
}
