//! Making a table: empty, or from an array, another table, files or a checkpoint.

use super::cache::HotRows;
use super::edit::Edits;
use super::{Access, Cache, Core, Counters, Layout, Location, Store, Table};
use crate::backend::cuda::Module;
use crate::base::limits::check_shape;
use crate::base::partition::Shards;
use crate::exchange::min_capacity;
use crate::group::{Request, Turn};
use crate::io::checkpoint::{Saved, Snapshot};
use crate::io::files::{FileSet, OpenFiles};
use crate::{Array, DType, Files, Group, Partition, Result};
use std::path::PathBuf;
use std::sync::Arc;
use wholemem_comm::{ensure, error};

enum Source<'a> {
    Zeros(Vec<u64>, DType),
    Array(Vec<u64>, Array<'a>),
    Table(&'a Table),
    Files(Files),
    Checkpoint(PathBuf, Option<String>),
}

/// A source that has been looked into.
enum Content<'a> {
    Zeros,
    Array(Array<'a>),
    Table(&'a Table),
    Files(Arc<FileSet>),
    Checkpoint(Saved),
}

/// The settings of a table that is about to be made. Every rank gives the same.
#[must_use]
pub struct TableBuilder<'a> {
    source: Source<'a>,
    dtype: Option<DType>,
    layout: Layout,
    location: Option<Location>,
    partition: Partition,
    cache: Option<Cache>,
    wire: Option<DType>,
    dedup: bool,
}

impl<'a> TableBuilder<'a> {
    fn of(source: Source<'a>) -> Self {
        Self {
            source,
            dtype: None,
            layout: Layout::Auto,
            location: None,
            partition: Partition::Even,
            cache: None,
            wire: None,
            dedup: true,
        }
    }

    /// Zeros, in the shape `[rows]` or `[rows, columns]`.
    pub fn new(shape: &[u64], dtype: DType) -> Self {
        Self::of(Source::Zeros(shape.into(), dtype))
    }

    /// A copy of `values`, which is the whole table on every rank.
    pub fn from_array(shape: &[u64], values: impl Into<Array<'a>>) -> Self {
        Self::of(Source::Array(shape.into(), values.into()))
    }

    /// A copy of a table of the same group, in any layout, location and partition.
    pub fn from_table(table: &'a Table) -> Self {
        Self::of(Source::Table(table))
    }

    /// The rows of `files`. With [`Location::File`] they stay there.
    pub fn from_files(files: Files) -> Self {
        Self::of(Source::Files(files))
    }

    /// The table of a checkpoint, or the one called `name` among several.
    pub fn from_checkpoint(folder: impl Into<PathBuf>, name: Option<&str>) -> Self {
        Self::of(Source::Checkpoint(folder.into(), name.map(String::from)))
    }

    /// Casts the source's elements to `dtype`. A value beyond its range is an error, and so is a NaN for
    /// an integer type. So is a fraction there, unless it comes from an array or a table.
    pub fn dtype(self, dtype: DType) -> Self {
        Self {
            dtype: Some(dtype),
            ..self
        }
    }

    /// The default is [`Layout::Auto`].
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// The default is the GPU if the group has one, and otherwise the host.
    pub fn location(self, location: Location) -> Self {
        Self {
            location: Some(location),
            ..self
        }
    }

    /// The default is [`Partition::Even`].
    pub fn partition(self, partition: Partition) -> Self {
        Self { partition, ..self }
    }

    /// Keeps replicas of hot rows near their readers.
    pub fn cache(self, cache: Cache) -> Self {
        Self {
            cache: Some(cache),
            ..self
        }
    }

    /// Gathered f32 rows travel between islands as `dtype`, f16 or bf16, and arrive rounded to it.
    pub fn wire(self, dtype: DType) -> Self {
        Self {
            wire: Some(dtype),
            ..self
        }
    }

    /// Without dedup, a Distributed gather is the plain all-to-all. That is for comparison only.
    pub fn dedup(self, dedup: bool) -> Self {
        Self { dedup, ..self }
    }

    /// Looks into the source. If that fails on one rank, it fails on all.
    fn open(&self, turn: &mut Turn) -> Result<(Vec<u64>, DType, Content<'a>)> {
        let group = turn.group;
        let opened = match &self.source {
            Source::Zeros(shape, dtype) => Ok((shape.clone(), *dtype, Content::Zeros)),
            Source::Array(shape, array) => check_array(group, shape, array)
                .map(|()| (shape.clone(), array.dtype, Content::Array(*array))),
            Source::Table(table) if Arc::ptr_eq(&table.group.0, &group.0) => {
                Ok((table.shape().into(), table.dtype(), Content::Table(table)))
            }
            Source::Table(_) => Err(error!(
                InvalidInput,
                "the table to copy belongs to another group"
            )),
            Source::Files(files) => files.open(self.dtype).map(|parts| {
                (
                    parts.shape(),
                    parts.dtype(),
                    Content::Files(Arc::new(parts)),
                )
            }),
            Source::Checkpoint(folder, name) => {
                let saved = Saved::choose(&Snapshot::open_in(turn, folder)?, name.as_deref());
                saved.map(|saved| {
                    (
                        saved.shape().into(),
                        saved.dtype(),
                        Content::Checkpoint(saved),
                    )
                })
            }
        };
        turn.check("create a table", opened)
    }

    /// Checks the settings. Gives the table without its memory, and their description.
    fn plan(&self, group: &Group, shape: Vec<u64>, dtype: DType) -> Result<(Core, String)> {
        let (dtype, dedup) = (self.dtype.unwrap_or(dtype), self.dedup);
        let (rows, dim) = check_shape(&shape, dtype.size())?;
        let location = self.location.unwrap_or(if group.gpu().is_some() {
            Location::Device
        } else {
            Location::Host
        });
        ensure!(
            location != Location::File || matches!(self.source, Source::Files(_)),
            InvalidInput,
            "only a table that is opened from files lies in them"
        );
        let shards = Shards::new(&self.partition, rows, group.size())?;
        let layout = self.layout.resolve(group, location, &shards)?;
        ensure!(
            dedup || (layout == Layout::Distributed && self.cache.is_none()),
            InvalidInput,
            "only a distributed table without a cache can go without dedup"
        );
        let (islands, wire) = (layout.islands(group), self.wire.unwrap_or(dtype));
        ensure!(
            wire == dtype || (dtype == DType::F32 && matches!(wire, DType::F16 | DType::BF16)),
            InvalidInput,
            "float32 rows can travel as float16 or bfloat16, but not {dtype} rows as {wire}"
        );
        let wire = if islands.sets().len() > 1 {
            wire
        } else {
            dtype
        };
        if group.size() > 1 {
            min_capacity(
                &islands,
                group.0.settings.buffer_bytes,
                dim * dtype.sum_type().size(),
            )?;
        }
        let name = format!(
            "{} {dtype}",
            shape
                .iter()
                .map(u64::to_string)
                .collect::<Vec<_>>()
                .join(" x ")
        );
        let mut settings = vec![format!(
            "create a {layout} table of {name} in {location} memory"
        )];
        settings.extend(
            (self.partition != Partition::Even).then(|| format!("partition {:?}", self.partition)),
        );
        settings.extend(
            self.cache
                .as_ref()
                .map(|cache| cache.describe(rows))
                .transpose()?,
        );
        settings.extend((wire != dtype).then(|| format!("sent as {wire}")));
        settings.extend((!dedup).then(|| "without dedup".into()));
        let core = Core {
            id: 0,
            name,
            shape,
            dim,
            dtype,
            wire,
            dedup,
            layout,
            location,
            partition: self.partition.clone(),
            shards,
            islands,
            counters: Counters::default(),
            cached: self.cache.is_some(),
            edits: Edits::default(),
            home: group.clone(),
            store: Arc::default(),
        };
        Ok((core, settings.join(", ")))
    }

    /// Makes the table. Collective: if it fails on one rank, it fails on all.
    pub fn build(self, group: &Group) -> Result<Table> {
        let mut turn = group.turn(&Request::Other)?;
        let (shape, dtype, content) = self.open(&mut turn)?;
        let prepare = || {
            let (core, settings) = self.plan(group, shape, dtype)?;
            let what = settings + &content.describe();
            let files = match &content {
                Content::Files(parts) if core.location == Location::File => {
                    Some(OpenFiles::new(parts.clone(), &core, group)?)
                }
                _ => None,
            };
            if let Some(gpu) = group.queue().gpu() {
                let lanes = |dtype: DType| {
                    (1 << ((core.dim * dtype.size()) | 16).trailing_zeros()) / dtype.size()
                };
                let copy =
                    |from, to| Module::copy_rows(from, to, lanes(from).min(lanes(to)), core.dim);
                let (dtype, wire) = (core.dtype, core.wire);
                [
                    Module::Routing,
                    copy(dtype, dtype),
                    copy(dtype, wire),
                    copy(wire, dtype),
                ]
                .into_iter()
                .try_for_each(|module| gpu.preload(module))?;
            }
            Ok((core, what, files))
        };
        let (mut core, what, files) = turn.check("create a table", prepare())?;
        let store = turn.call(what, |call, _| {
            call.settle(Ok(()))?;
            if let Content::Files(parts) = &content {
                parts.confirm(call)?;
            }
            (core.id, core.name) = (
                call.number(),
                format!("table {} ({})", call.number(), core.name),
            );
            let mut store = Store::create(call, &core, group, files)?;
            store.cache = self
                .cache
                .as_ref()
                .map(|cache| HotRows::create(call, cache, &core, group, &store))
                .transpose()?
                .flatten();
            Ok(store)
        })?;
        *core.store.write() = Some(store.into_shared());
        turn.connect(&core.islands)?;
        let table = Table {
            core: Arc::new(core),
            group: group.clone(),
        };
        group.0.tables.add(table.core.id, &table.core);
        if table.location() == Location::File {
            return table
                .warm_together(&mut turn, &table.core.hold(Access::Read)?, &group.queue())
                .map(|()| table.clone());
        }
        drop(turn);
        if table.location() == Location::Managed {
            table.migrate(Location::Device, false)?;
        }
        content.fill(&table).map(|()| table)
    }
}

fn check_array(group: &Group, shape: &[u64], array: &Array) -> Result<()> {
    let (rows, dim) = check_shape(shape, array.dtype.size())?;
    let len = array.len();
    ensure!(
        len as u64 == rows * dim as u64,
        InvalidInput,
        "{len} elements do not fill the shape {shape:?}"
    );
    array.check_device("values", &group.queue())
}

impl Content<'_> {
    /// What the ranks must agree on, as the end of the table's description.
    fn describe(&self) -> String {
        match self {
            Self::Zeros | Self::Array(_) => String::new(),
            Self::Table(table) => format!(", from {}", table.core.name),
            Self::Files(parts) => format!(", from {}", parts.describe()),
            Self::Checkpoint(saved) => format!(", from {}", saved.describe()),
        }
    }

    fn fill(self, table: &Table) -> Result<()> {
        match self {
            Self::Zeros => Ok(()),
            Self::Array(array) => {
                let edit = table.edit()?;
                edit.write_rows(0, array)
                    .map_err(|error| table.group.refuse(error))?;
                edit.finish()
            }
            Self::Table(source) => {
                let (edit, shard) = (table.edit()?, table.core.hold(Access::Read)?.own_shard()?);
                source.move_into(table, shard)?;
                edit.finish()
            }
            Self::Files(parts) => parts.load_into(table),
            Self::Checkpoint(saved) => {
                saved.load_into(&mut table.group.turn(&Request::Other)?, table)
            }
        }
    }
}
