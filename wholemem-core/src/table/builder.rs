//! Making a table.

use super::edit::Edits;
use super::fetch::fill_cache;
use super::hold::StoreLock;
use super::sources::Source;
use super::{Access, Content, Core, Origin, StoredSource, Table, TableName};
use crate::Result;
use crate::backend::Array;
use crate::base::{DType, Encoding, Partition, RowFormat, Shards, check_shape};
use crate::exchange::{self, Repeats};
use crate::group::{Collective, Group};
use crate::storage::{Cache, CacheTerms, Caching, FileTier, Layout, Location, Spec, Store};
use serde::Serialize;
use std::sync::Arc;
use wholemem_comm::{Description, Named, ensure};

/// A creation, until its preparation has worked out the [`Creation`].
const CREATE: Named = Named("create a table");

/// The settings of a table that is about to be made. Every rank gives the same.
#[must_use]
pub struct TableBuilder<'a> {
    source: Source<'a>,
    dtype: Option<DType>,
    encoding: Option<Encoding>,
    layout: Layout,
    location: Option<Location>,
    partition: Option<Partition>,
    cache: Option<Cache>,
    /// The table whose write-back cache it shares.
    beside: Option<Arc<Store>>,
    wire: Option<DType>,
    dedup: bool,
}

impl<'a> TableBuilder<'a> {
    fn of(source: Source<'a>) -> Self {
        Self {
            source,
            dtype: None,
            encoding: None,
            layout: Layout::Auto,
            location: None,
            partition: None,
            cache: None,
            beside: None,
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

    /// Each rank's `values`, in rank order. `shape` is that of this rank's, so ranks may differ in
    /// its first number. The rows stay with their rank, unless a partition is given.
    pub fn from_local(shape: &[u64], values: impl Into<Array<'a>>) -> Self {
        Self::of(Source::Local(shape.into(), values.into()))
    }

    /// A copy of a table of the same group, in any layout, location and partition.
    pub fn from_table(table: &'a Table) -> Self {
        Self::of(Source::Table(table))
    }

    pub(crate) fn from_stored(source: impl StoredSource + 'static) -> Self {
        Self::of(Source::Stored(Box::new(source)))
    }

    /// Casts the source's elements to `dtype`. A value beyond its range is an error, and so is a
    /// NaN for an integer type. So is a fraction there, unless it comes from an array or a table.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.dtype = Some(dtype);
        self
    }

    /// Stores the rows of a float table in fewer bytes. They are encoded as they are loaded, and a
    /// NaN or an infinity is an error. The default is plain, or the encoding of a table or
    /// checkpoint that is copied.
    pub fn encoding(mut self, encoding: Encoding) -> Self {
        self.encoding = Some(encoding);
        self
    }

    /// The default is [`Layout::Auto`].
    pub fn layout(mut self, layout: Layout) -> Self {
        self.layout = layout;
        self
    }

    /// The default is the GPU if the group has one, and otherwise the host.
    pub fn location(mut self, location: Location) -> Self {
        self.location = Some(location);
        self
    }

    /// The default is [`Partition::Even`], except after [`TableBuilder::from_local`].
    pub fn partition(mut self, partition: Partition) -> Self {
        self.partition = Some(partition);
        self
    }

    /// Keeps replicas of hot rows near their readers.
    pub fn cache(mut self, cache: Cache) -> Self {
        self.cache = Some(cache);
        self
    }

    /// Gathered f32 rows travel between islands as `dtype`, f16 or bf16, and arrive rounded to it.
    pub fn wire(mut self, dtype: DType) -> Self {
        self.wire = Some(dtype);
        self
    }

    /// Without dedup, a Distributed gather is the plain all-to-all. That is for comparison only.
    pub fn dedup(mut self, dedup: bool) -> Self {
        self.dedup = dedup;
        self
    }

    /// For an optimizer's state: its rows lie wherever those of the table of `store` do.
    pub(crate) fn beside(mut self, store: &Arc<Store>) -> Self {
        let spec = &store.spec;
        self.beside = spec.writes_back.then(|| store.clone());
        self.layout(spec.layout)
            .location(spec.location)
            .partition(spec.partition.clone())
    }

    /// Makes the table. Collective: if it fails on one rank, it fails on all.
    pub fn build(self, group: &Group) -> Result<Table> {
        group.collective(
            &CREATE,
            |call| self.prepare(call),
            |call, prepared| self.create(call, prepared),
        )
    }

    /// As [`TableBuilder::build`], as a step of another call.
    pub(crate) fn build_in(self, call: &Collective) -> Result<Table> {
        call.step(Description::of(&CREATE), || {
            let prepared = self.prepare(call)?;
            call.confirm()?;
            self.create(call, prepared)
        })
    }

    fn prepare(&self, call: &Collective) -> Result<Prepared<'a>> {
        let group = call.group();
        let content = self.source.open(call, self.dtype)?;
        let spec = self.resolve(group, &*content)?;
        let files = match spec.location {
            Location::File => Some(content.file_tier(&spec, group)?),
            _ => None,
        };
        let check_cache = |cache: &Cache| cache.check(spec.rows());
        let creation = Creation {
            shape: &spec.shape,
            dtype: spec.format.dtype,
            encoding: spec.format.encoding,
            wire: spec.wire.dtype,
            layout: spec.layout.to_string(),
            location: spec.location.to_string(),
            partition: &spec.partition,
            cache: self.cache.as_ref().map(check_cache).transpose()?,
            dedup: self.dedup,
            origin: content.origin(),
        };
        group.queue().preload_gather(spec.format, spec.wire)?;
        call.describe_as(Description::of(&creation));
        Ok(Prepared {
            content,
            spec: Arc::new(spec),
            files,
        })
    }

    /// Checks the settings, and fills in the defaults.
    fn resolve(&self, group: &Group, content: &dyn Content) -> Result<Spec> {
        let shape = content.shape();
        let dtype = self.dtype.unwrap_or(content.dtype());
        let extent = check_shape(&shape, dtype.size())?;
        let encoding = self.encoding.unwrap_or(content.encoding());
        if !encoding.is_plain() {
            ensure!(
                dtype.is_float(),
                InvalidInput,
                "{encoding} rows decode to floats, not to {dtype}: give the table a float dtype"
            );
            ensure!(
                self.wire.is_none(),
                InvalidInput,
                "{encoding} rows travel as they are stored, so the table takes no wire dtype"
            );
        }
        let format = RowFormat::new(extent.dim, dtype).encoded(encoding);
        let location = match (self.location, group.gpu()) {
            (Some(location), _) => location,
            (None, Some(_)) => Location::Device,
            (None, None) => Location::Host,
        };
        let partition = self
            .partition
            .clone()
            .unwrap_or_else(|| content.partition());
        let shards = Shards::new(&partition, extent.rows, group.size())?;
        let writes_back =
            self.beside.is_some() || self.cache.as_ref().is_some_and(|cache| cache.write_back);
        let layout = match writes_back {
            true => self.layout_for_write_back(location, format)?,
            false => self.layout.resolve(group, location, &shards)?,
        };
        ensure!(
            self.dedup || (layout == Layout::Distributed && self.cache.is_none()),
            InvalidInput,
            "only a distributed table without a cache can go without dedup"
        );
        let wire = self.wire.unwrap_or(dtype);
        ensure!(
            wire == dtype || (dtype == DType::F32 && matches!(wire, DType::F16 | DType::BF16)),
            InvalidInput,
            "float32 rows can travel as float16 or bfloat16, but not {dtype} rows as {wire}"
        );
        let island = layout.island(group);
        if group.size() > 1 {
            let summed = format.cast(dtype.sum_type()).encoded(encoding);
            exchange::check_capacity(group, &island, summed.bytes())?;
        }
        Ok(Spec {
            shape,
            format,
            wire: if island.is_whole_group() {
                format
            } else {
                format.cast(wire).encoded(encoding)
            },
            repeats: if self.dedup {
                Repeats::Removed
            } else {
                Repeats::Kept
            },
            layout,
            location,
            partition,
            shards,
            island,
            cached: self.cache.is_some() || writes_back,
            writes_back,
            sections: Default::default(),
        })
    }

    /// Checks that a write-back cache suits the table.
    fn layout_for_write_back(&self, location: Location, format: RowFormat) -> Result<Layout> {
        ensure!(
            location == Location::Host,
            InvalidInput,
            "a write-back cache is for a table in host memory, not in {location} memory: set its \
             location"
        );
        ensure!(
            !format.is_encoded() && matches!(format.dtype, DType::F32 | DType::F16 | DType::BF16),
            InvalidInput,
            "a write-back cache is for a table that can be trained: plain float32, float16 or \
             bfloat16"
        );
        ensure!(
            !self.layout.is_one_sided(),
            Unsupported,
            "only its owner sees a row in a write-back cache, so the {} layout cannot have one: \
             use the hierarchy layout",
            self.layout
        );
        Ok(match self.layout {
            Layout::Auto => Layout::Hierarchy,
            given => given,
        })
    }

    fn caching(&self) -> Caching<'_> {
        let shared = self.beside.as_ref();
        match (
            &self.cache,
            shared.and_then(|store| store.write_back.as_ref()),
        ) {
            (Some(cache), _) => Caching::Own(cache),
            (None, Some(shared)) => Caching::Beside(shared),
            (None, None) => Caching::None,
        }
    }

    fn create(&self, call: &Collective, prepared: Prepared) -> Result<Table> {
        let Prepared {
            content,
            spec,
            files,
        } = prepared;
        let group = call.group();
        call.try_all(|| content.confirm())?;
        let number = call.new_number()?;
        let store = Store::create(call, number, spec.clone(), files, self.caching())?;
        let store = Arc::new(store);
        if let Some(cache) = &store.write_back {
            cache.enrol(&store);
        }
        exchange::connect(call, &spec.island)?;
        let text = format!("table {number} ({})", Size(&spec.shape, spec.format.dtype));
        let core = Arc::new(Core {
            name: TableName { number, text },
            spec,
            path: store.path,
            edits: Edits::default(),
            version: 0.into(),
            is_replayed: false.into(),
            home: group.clone(),
            store: StoreLock::new(store),
        });
        group.register(number, &core);
        let table = Table {
            core,
            group: group.clone(),
        };
        if table.location() == Location::Managed {
            call.try_all(|| table.migrate(Location::Device, false))?;
        }
        if table.location() != Location::File {
            content.fill(call, &table)?;
        }
        if table.location() == Location::File || table.spec().writes_back {
            call.try_all(|| {
                let store = table.core.hold(Access::Read)?;
                fill_cache(call, &table, &store, &group.queue())
            })?;
        }
        Ok(table)
    }
}

struct Prepared<'a> {
    content: Box<dyn Content + 'a>,
    spec: Arc<Spec>,
    files: Option<Box<dyn FileTier>>,
}

/// Reads as `1000 x 4 float32`.
struct Size<'a>(&'a [u64], DType);

impl std::fmt::Display for Size<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sizes: Vec<String> = self.0.iter().map(u64::to_string).collect();
        write!(f, "{} {}", sizes.join(" x "), self.1)
    }
}

/// All that the ranks must agree on when they make a table.
#[derive(Serialize)]
struct Creation<'a> {
    shape: &'a [u64],
    dtype: DType,
    encoding: Encoding,
    wire: DType,
    layout: String,
    location: String,
    partition: &'a Partition,
    cache: Option<CacheTerms>,
    dedup: bool,
    origin: Origin,
}

impl std::fmt::Display for Creation<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let size = Size(self.shape, self.dtype);
        write!(
            f,
            "create a {} table of {size} in {} memory",
            self.layout, self.location
        )?;
        if !self.encoding.is_plain() {
            write!(f, ", encoded as {}", self.encoding)?;
        }
        if *self.partition != Partition::Even {
            write!(f, ", partition {:?}", self.partition)?;
        }
        if let Some(cache) = &self.cache {
            write!(f, ", {cache}")?;
        }
        if self.wire != self.dtype {
            write!(f, ", sent as {}", self.wire)?;
        }
        if !self.dedup {
            write!(f, ", without dedup")?;
        }
        match self.origin {
            Origin::Zeros => Ok(()),
            _ => write!(f, ", from {}", self.origin),
        }
    }
}
