//! A graph's edges from files. Each rank reads an equal share of the rows.

use super::file_set::FileSetReader;
use super::{FileSet, Files, Part, hash_of};
use crate::Result;
use crate::backend::{Array, HostBuffer};
use crate::base::{DType, Partition, RowFormat, Shards};
use crate::graph::{EdgeArrays, EdgeReader, EdgeSource, Edges, StoredEdges};
use crate::group::Group;
use std::ops::Range;
use wholemem_comm::ensure;

impl Edges<'_> {
    /// An edge for each row of `files`, which have two columns or select two: the source, and then
    /// the target. An array of two rows has an edge in each column.
    ///
    /// Beside the formats of tables, `.txt`, `.edges`, `.edgelist` and `.el` are read as text. Its
    /// fields may be set apart by blanks, and its lines may be comments after `#` or `%`.
    pub fn from_files(files: Files) -> Self {
        Self::from_columns(files, None, None)
    }

    /// As [`Edges::from_files`], with the weights and the times in the columns of these names.
    pub fn from_columns(mut files: Files, weights: Option<&str>, times: Option<&str>) -> Self {
        files.edge_list = true;
        let column = |name: &str| files.clone().select([name]);
        Self::from_stored(EdgeFiles {
            weights: weights.map(column),
            times: times.map(column),
            ends: files,
        })
    }
}

struct EdgeFiles {
    ends: Files,
    weights: Option<Files>,
    times: Option<Files>,
}

fn open_column(files: Option<&Files>, dtype: DType, rows: u64) -> Result<Option<FileSet>> {
    let Some(files) = files else { return Ok(None) };
    let set = files.open(Some(dtype))?;
    ensure!(
        set.shape()[0] == rows && (rows == 0 || set.parts[0].dim() == 1),
        InvalidInput,
        "{} has {rows} edges, but its {:?} has the shape {:?}",
        set.parts[0].path().display(),
        files.names.clone().unwrap_or_default().concat(),
        set.shape()
    );
    Ok(Some(set))
}

/// Whether the columns have the usual names of a target and a source, in that order.
fn is_reversed(part: &Part) -> bool {
    const NAMES: [[&str; 2]; 5] = [
        ["dst", "src"],
        ["target", "source"],
        ["Target", "Source"],
        ["destination", "source"],
        ["to", "from"],
    ];
    let is_named = |names: &[&str; 2]| part.header.column_names == Some(hash_of(names));
    NAMES.iter().any(is_named)
}

impl EdgeFiles {
    fn check_ends(&self, part: &Part) -> Result<()> {
        let path = part.path().display();
        let advice = "name those of the source and the target in `columns`";
        let columns = part.dim();
        ensure!(
            columns == 2,
            InvalidInput,
            "{path} has {columns} columns, and an edge has two: {}",
            part.plain().map_or(
                advice,
                |_| "load the array, and build the graph from its columns"
            )
        );
        ensure!(
            self.ends.names.is_some() || !is_reversed(part),
            InvalidInput,
            "by their names, the first column of {path} is the target: {advice}"
        );
        let dtype = part.dtype();
        ensure!(
            !dtype.is_float() || dtype == DType::F64,
            InvalidInput,
            "{path} holds {dtype}, which rounds large node ids: save them as integers"
        );
        Ok(())
    }
}

impl StoredEdges for EdgeFiles {
    fn open(&self, group: &Group) -> Result<Box<dyn EdgeSource>> {
        let ends = self.ends.open(Some(DType::I64))?;
        let rows = ends.shape()[0];
        if rows > 0 {
            self.check_ends(&ends.parts[0])?;
        }
        let shares = Shards::new(&Partition::Even, rows, group.size())?;
        Ok(Box::new(OpenEdges {
            weights: open_column(self.weights.as_ref(), DType::F64, rows)?,
            times: open_column(self.times.as_ref(), DType::I64, rows)?,
            ends,
            first_row: shares.starts[group.rank()],
            len: shares.count(group.rank()),
        }))
    }
}

struct OpenEdges {
    ends: FileSet,
    weights: Option<FileSet>,
    times: Option<FileSet>,
    /// This rank's share.
    first_row: u64,
    len: usize,
}

impl EdgeSource for OpenEdges {
    fn len(&self) -> usize {
        self.len
    }

    fn has_weights(&self) -> bool {
        self.weights.is_some()
    }

    fn has_times(&self) -> bool {
        self.times.is_some()
    }

    fn fingerprint(&self) -> u64 {
        let sets = [Some(&self.ends), self.weights.as_ref(), self.times.as_ref()];
        hash_of(&sets.map(|set| set.map(FileSet::fingerprint)))
    }

    fn locate(&self, index: usize) -> String {
        self.ends.locate(self.first_row + index as u64)
    }

    fn reader(&self) -> Box<dyn EdgeReader + '_> {
        let weights = self.weights.as_ref();
        let times = self.times.as_ref();
        Box::new(Reader {
            edges: self,
            ends: Columns::new(&self.ends, DType::I64),
            weights: weights.map(|set| Columns::new(set, DType::F64)),
            times: times.map(|set| Columns::new(set, DType::I64)),
            sources: HostBuffer::default(),
            targets: HostBuffer::default(),
        })
    }
}

/// Reads rows in the files' own dtype, and checks that they fit another.
struct Columns<'a> {
    set: &'a FileSet,
    reader: FileSetReader<'a>,
    buffer: HostBuffer,
}

impl<'a> Columns<'a> {
    fn new(set: &'a FileSet, dtype: DType) -> Self {
        Self {
            set,
            reader: set.reader(RowFormat::new(1, dtype)),
            buffer: HostBuffer::default(),
        }
    }

    fn read(&mut self, rows: Range<u64>) -> Result<Array<'_>> {
        let len = (rows.end - rows.start) as usize * self.set.parts[0].dim();
        let out = self.buffer.take(len, self.set.dtype())?;
        self.reader.read(std::iter::once(rows), out)?;
        Ok(out.shared())
    }
}

struct Reader<'a> {
    edges: &'a OpenEdges,
    ends: Columns<'a>,
    weights: Option<Columns<'a>>,
    times: Option<Columns<'a>>,
    sources: HostBuffer,
    targets: HostBuffer,
}

/// A copy of one of the two columns of `pairs`.
fn column<'b>(pairs: Array, index: usize, buffer: &'b mut HostBuffer) -> Result<Array<'b>> {
    let size = pairs.dtype.size();
    let out = buffer.take(pairs.len() / 2, pairs.dtype)?;
    pairs.bytes.on_host().read(|pairs| {
        out.bytes.on_host().write(|out| {
            for (value, pair) in out.chunks_exact_mut(size).zip(pairs.chunks_exact(2 * size)) {
                value.copy_from_slice(&pair[index * size..][..size]);
            }
        });
    });
    Ok(out.shared())
}

impl EdgeReader for Reader<'_> {
    fn prepare(&mut self) -> Result<bool> {
        let mut more = false;
        let all = [
            Some(&mut self.ends),
            self.weights.as_mut(),
            self.times.as_mut(),
        ];
        for columns in all.into_iter().flatten().filter(|_| self.edges.len > 0) {
            more |= columns.reader.approach(self.edges.first_row)?;
        }
        Ok(more)
    }

    fn read(&mut self, edges: Range<usize>) -> Result<EdgeArrays<'_>> {
        let first_row = self.edges.first_row;
        let rows = first_row + edges.start as u64..first_row + edges.end as u64;
        let pairs = self.ends.read(rows.clone())?;
        let weights = self.weights.as_mut();
        let times = self.times.as_mut();
        Ok(EdgeArrays {
            sources: column(pairs, 0, &mut self.sources)?,
            targets: Some(column(pairs, 1, &mut self.targets)?),
            weights: weights.map(|each| each.read(rows.clone())).transpose()?,
            times: times.map(|each| each.read(rows)).transpose()?,
        })
    }
}
