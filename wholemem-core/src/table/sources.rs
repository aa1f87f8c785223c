//! What a new table is filled with.

use super::copy::copy_table;
use super::local_arrays::LocalArrays;
use super::shard::ShardWriter;
use super::{Table, rewrite};
use crate::Result;
use crate::backend::{Array, Fit};
use crate::base::{DType, Encoding, Partition, check_shape};
use crate::group::{Collective, Group};
use crate::storage::{FileTier, Spec};
use serde::Serialize;
use wholemem_comm::{ensure, error};

pub(super) enum Source<'a> {
    Zeros(Vec<u64>, DType),
    /// The whole table.
    Array(Vec<u64>, Array<'a>),
    /// This rank's rows.
    Local(Vec<u64>, Array<'a>),
    Table(&'a Table),
    Stored(Box<dyn StoredSource>),
}

/// Files or a checkpoint, which only a later layer can read.
pub(crate) trait StoredSource: Send + Sync {
    /// Looks into it, for a table that is to have the dtype `cast`. An agreement is due before and
    /// after.
    fn open(&self, call: &Collective, cast: Option<DType>) -> Result<Box<dyn Content>>;
}

/// A source that has been looked into.
pub(crate) trait Content {
    fn shape(&self) -> Vec<u64>;

    fn dtype(&self) -> DType;

    /// That of a table that names none.
    fn encoding(&self) -> Encoding {
        Encoding::Plain
    }

    fn origin(&self) -> Origin;

    /// The partition of a table that names none.
    fn partition(&self) -> Partition {
        Partition::Even
    }

    /// Serves the rows where they are, for [`Location::File`](crate::Location::File).
    fn file_tier(&self, _spec: &Spec, _group: &Group) -> Result<Box<dyn FileTier>> {
        Err(error!(
            InvalidInput,
            "only a table that is opened from files lies in them"
        ))
    }

    /// Checks what can be checked only once every rank has opened the source.
    fn confirm(&self) -> Result<()> {
        Ok(())
    }

    /// Writes the rows into a new table. Collective.
    fn fill(&self, call: &Collective, table: &Table) -> Result<()>;
}

/// What the ranks compare of a source.
#[derive(Serialize)]
pub(crate) enum Origin {
    Zeros,
    Array,
    Local,
    Table { number: u64, name: String },
    Files { dtype: DType, fingerprint: u64 },
    Checkpoint { name: String },
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Zeros => f.write_str("zeros"),
            Self::Array => f.write_str("an array"),
            Self::Local => f.write_str("each rank's rows"),
            Self::Table { name, .. } => f.write_str(name),
            Self::Files { dtype, fingerprint } => write!(
                f,
                "files of {dtype} whose content has the fingerprint {:08x}",
                *fingerprint as u32
            ),
            Self::Checkpoint { name } => write!(f, "the checkpoint's {name:?}"),
        }
    }
}

impl<'a> Source<'a> {
    /// An agreement is due before and after.
    pub fn open(&self, call: &Collective, cast: Option<DType>) -> Result<Box<dyn Content + 'a>> {
        match self {
            Self::Zeros(shape, dtype) => Ok(Box::new(Zeros {
                shape: shape.clone(),
                dtype: *dtype,
            })),
            Self::Array(shape, values) => {
                check_array(call.group(), shape, *values)?;
                Ok(Box::new(WholeArray {
                    shape: shape.clone(),
                    values: *values,
                }))
            }
            Self::Local(shape, values) => Ok(Box::new(LocalArrays::open(call, shape, *values)?)),
            Self::Table(table) => {
                ensure!(
                    table.group.is(call.group()),
                    InvalidInput,
                    "the table to copy belongs to another group"
                );
                Ok(Box::new(OtherTable(table)))
            }
            Self::Stored(source) => source.open(call, cast),
        }
    }
}

pub(super) fn check_array(group: &Group, shape: &[u64], values: Array) -> Result<()> {
    let extent = check_shape(shape, values.dtype.size())?;
    let len = values.len();
    ensure!(
        len as u64 == extent.rows * extent.dim as u64,
        InvalidInput,
        "{len} elements do not fill the shape {shape:?}"
    );
    values.check_device("values", &group.queue())
}

pub(super) fn write_shard(
    call: &Collective,
    table: &Table,
    work: impl FnOnce(ShardWriter) -> Result<()>,
) -> Result<()> {
    rewrite(call, table, |store| {
        work(ShardWriter {
            store,
            queue: table.group.queue(),
            fit: Fit::Truncated,
        })
    })
}

struct Zeros {
    shape: Vec<u64>,
    dtype: DType,
}

impl Content for Zeros {
    fn shape(&self) -> Vec<u64> {
        self.shape.clone()
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn origin(&self) -> Origin {
        Origin::Zeros
    }

    /// New memory is zeros already.
    fn fill(&self, _: &Collective, _: &Table) -> Result<()> {
        Ok(())
    }
}

struct WholeArray<'a> {
    shape: Vec<u64>,
    values: Array<'a>,
}

impl Content for WholeArray<'_> {
    fn shape(&self) -> Vec<u64> {
        self.shape.clone()
    }

    fn dtype(&self) -> DType {
        self.values.dtype
    }

    fn origin(&self) -> Origin {
        Origin::Array
    }

    fn fill(&self, call: &Collective, table: &Table) -> Result<()> {
        write_shard(call, table, |writer| writer.write_rows(0, self.values))
    }
}

struct OtherTable<'a>(&'a Table);

impl Content for OtherTable<'_> {
    fn shape(&self) -> Vec<u64> {
        self.0.shape().into()
    }

    fn dtype(&self) -> DType {
        self.0.dtype()
    }

    fn encoding(&self) -> Encoding {
        self.0.encoding()
    }

    fn origin(&self) -> Origin {
        Origin::Table {
            number: self.0.name().number,
            name: self.0.name().to_string(),
        }
    }

    fn fill(&self, call: &Collective, table: &Table) -> Result<()> {
        copy_table(call, self.0, table)
    }
}
