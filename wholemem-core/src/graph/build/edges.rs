//! The edges of one type, as the caller has them.

use crate::Result;
use crate::backend::{Array, Queue};
use crate::group::Group;
use std::ops::Range;
use wholemem_comm::ensure;

/// The edges of one type. An edge's id is its position among them.
#[must_use]
pub struct Edges<'a> {
    origin: Origin<'a>,
    weights: Option<Array<'a>>,
    times: Option<Array<'a>>,
    undirected: bool,
}

enum Origin<'a> {
    Pairs {
        sources: Array<'a>,
        targets: Array<'a>,
        is_part: bool,
    },
    Csc {
        offsets: Array<'a>,
        sources: Array<'a>,
    },
    Stored(Box<dyn StoredEdges>),
}

/// Files, which only a later layer can read.
pub(crate) trait StoredEdges: Send + Sync {
    /// Looks into them, for this rank to read its share.
    fn open(&self, group: &Group) -> Result<Box<dyn EdgeSource>>;
}

/// The edges that this rank reads.
pub(crate) trait EdgeSource {
    fn len(&self) -> usize;

    fn has_weights(&self) -> bool;

    fn has_times(&self) -> bool;

    /// What ranks compare, to learn whether they read the same files.
    fn fingerprint(&self) -> u64 {
        0
    }

    /// Where the user finds an edge, such as "edge 7".
    fn locate(&self, index: usize) -> String;

    fn reader(&self) -> Box<dyn EdgeReader + '_>;
}

/// One pass over an [`EdgeSource`].
pub(crate) trait EdgeReader {
    /// Does one step of what must come before the first read. False when none is left.
    fn prepare(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// The ranges ascend.
    fn read(&mut self, edges: Range<usize>) -> Result<EdgeArrays<'_>>;
}

/// Equally long arrays, in any memory.
#[derive(Clone, Copy)]
pub(crate) struct EdgeArrays<'a> {
    pub sources: Array<'a>,
    /// Absent for edges in CSC order.
    pub targets: Option<Array<'a>>,
    pub weights: Option<Array<'a>>,
    pub times: Option<Array<'a>>,
}

impl<'a> EdgeArrays<'a> {
    pub(super) fn slice(&self, edges: Range<usize>) -> Self {
        let slice = |array: Array<'a>| array.rows(edges.clone(), 1);
        Self {
            sources: slice(self.sources),
            targets: self.targets.map(slice),
            weights: self.weights.map(slice),
            times: self.times.map(slice),
        }
    }

    fn check(&self, queue: &Queue) -> Result<()> {
        let len = self.sources.len();
        self.sources.check_integers("sources", queue)?;
        for (what, array) in [
            ("targets", self.targets),
            ("weights", self.weights),
            ("times", self.times),
        ] {
            let Some(array) = array else { continue };
            let found = array.len();
            ensure!(
                found == len,
                InvalidInput,
                "there are {len} sources, but {found} {what}"
            );
            match what {
                "weights" => array.check_device(what, queue)?,
                _ => array.check_integers(what, queue)?,
            }
        }
        Ok(())
    }
}

impl EdgeSource for EdgeArrays<'_> {
    fn len(&self) -> usize {
        self.sources.len()
    }

    fn has_weights(&self) -> bool {
        self.weights.is_some()
    }

    fn has_times(&self) -> bool {
        self.times.is_some()
    }

    fn locate(&self, index: usize) -> String {
        format!("edge {index}")
    }

    fn reader(&self) -> Box<dyn EdgeReader + '_> {
        Box::new(*self)
    }
}

impl EdgeReader for EdgeArrays<'_> {
    fn read(&mut self, edges: Range<usize>) -> Result<EdgeArrays<'_>> {
        Ok(self.slice(edges))
    }
}

/// Edges that have been checked as far as is possible without reading them.
pub(super) struct Input<'a> {
    pub source: Box<dyn EdgeSource + 'a>,
    /// Whether each rank has other edges, which follow those of the lower ranks.
    pub is_part: bool,
    /// Present if the edges are in CSC order.
    pub offsets: Option<Array<'a>>,
    pub undirected: bool,
}

impl<'a> Edges<'a> {
    fn of(origin: Origin<'a>) -> Self {
        Self {
            origin,
            weights: None,
            times: None,
            undirected: false,
        }
    }

    /// An edge from each of `sources` to its one of `targets`. Every rank gives all edges.
    pub fn new(sources: impl Into<Array<'a>>, targets: impl Into<Array<'a>>) -> Self {
        Self::of(Origin::Pairs {
            sources: sources.into(),
            targets: targets.into(),
            is_part: false,
        })
    }

    /// As [`Edges::new`], but each rank gives any part of the edges. They count in rank order.
    pub fn local(sources: impl Into<Array<'a>>, targets: impl Into<Array<'a>>) -> Self {
        Self::of(Origin::Pairs {
            sources: sources.into(),
            targets: targets.into(),
            is_part: true,
        })
    }

    /// The edges into node `n` come from `sources[offsets[n]..offsets[n + 1]]`. Every rank gives
    /// all edges.
    pub fn from_csc(offsets: impl Into<Array<'a>>, sources: impl Into<Array<'a>>) -> Self {
        Self::of(Origin::Csc {
            offsets: offsets.into(),
            sources: sources.into(),
        })
    }

    pub(crate) fn from_stored(stored: impl StoredEdges + 'static) -> Self {
        Self::of(Origin::Stored(Box::new(stored)))
    }

    /// A finite weight of 0 or more for each edge.
    pub fn weights(mut self, weights: impl Into<Array<'a>>) -> Self {
        self.weights = Some(weights.into());
        self
    }

    /// An integer time for each edge.
    pub fn times(mut self, times: impl Into<Array<'a>>) -> Self {
        self.times = Some(times.into());
        self
    }

    /// Adds the reverse of every edge. Of `n` edges, the reverse of edge `i` has the id `n + i`.
    pub fn undirected(mut self, undirected: bool) -> Self {
        self.undirected = undirected;
        self
    }

    pub(super) fn open(&self, group: &Group) -> Result<Input<'a>> {
        let queue = group.queue();
        let arrays = |sources, targets| -> Result<Box<dyn EdgeSource + 'a>> {
            let arrays = EdgeArrays {
                sources,
                targets,
                weights: self.weights,
                times: self.times,
            };
            arrays.check(&queue)?;
            Ok(Box::new(arrays))
        };
        let input = |source, is_part: bool, offsets| Input {
            source,
            is_part: is_part && group.size() > 1,
            offsets,
            undirected: self.undirected,
        };
        match self.origin {
            Origin::Pairs {
                sources,
                targets,
                is_part,
            } => Ok(input(arrays(sources, Some(targets))?, is_part, None)),
            Origin::Csc { offsets, sources } => {
                offsets.check_integers("offsets", &queue)?;
                ensure!(
                    offsets.len() > 0,
                    InvalidInput,
                    "the offsets are empty: they need one entry more than there are nodes"
                );
                ensure!(
                    !self.undirected,
                    InvalidInput,
                    "edges in CSC order cannot be made undirected: give their sources and targets"
                );
                Ok(input(arrays(sources, None)?, false, Some(offsets)))
            }
            Origin::Stored(ref stored) => {
                ensure!(
                    self.weights.is_none() && self.times.is_none(),
                    InvalidInput,
                    "edges from files take their weights and times from files too"
                );
                Ok(input(stored.open(group)?, true, None))
            }
        }
    }
}
