//! The sizes past which a request is refused.

use crate::Result;
use wholemem_comm::ensure;

/// Cache entries keep a key in 44 bits.
pub(crate) const MAX_ROWS: u64 = 1 << 40;
const MAX_COLUMNS: u64 = 1 << 20;
/// Positions in a batch are 31-bit.
const MAX_IDS: usize = 1 << 30;
/// What a process can address.
const MAX_TABLE_BYTES: u128 = 1 << 47;

/// The size of a table. One of a single dimension has one column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub rows: u64,
    pub dim: usize,
}

/// Checks a table's shape, and gives its rows and columns.
pub(crate) fn check_shape(shape: &[u64], element_bytes: usize) -> Result<Extent> {
    ensure!(
        matches!(shape.len(), 1 | 2),
        InvalidInput,
        "a table has one or two dimensions, not the shape {shape:?}"
    );
    let rows = shape[0];
    let columns = shape.get(1).copied().unwrap_or(1);
    ensure!(
        rows <= MAX_ROWS,
        InvalidInput,
        "{rows} rows exceed the limit of {MAX_ROWS}"
    );
    ensure!(
        (1..=MAX_COLUMNS).contains(&columns),
        InvalidInput,
        "a row has 1 to {MAX_COLUMNS} columns, not {columns}"
    );
    let bytes = rows as u128 * columns as u128 * element_bytes as u128;
    ensure!(
        bytes <= MAX_TABLE_BYTES,
        OutOfMemory,
        "{bytes} bytes exceed a table's limit of {MAX_TABLE_BYTES}"
    );
    Ok(Extent {
        rows,
        dim: columns as usize,
    })
}

pub(crate) fn check_batch(ids: usize) -> Result<()> {
    ensure!(
        ids <= MAX_IDS,
        InvalidInput,
        "{ids} ids exceed the limit of {MAX_IDS} for one call"
    );
    Ok(())
}
