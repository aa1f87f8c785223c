//! Draws edges from neighbour lists.
//!
//! A *request* names a node, a tree and a *piece*: a run of the draws that the tree makes from the
//! node's list. Its reply is a fixed number of *slots*, some of which may stay empty. A reply
//! depends on nothing else, so any rank that maps the list can give it.

use super::choices::{Choices, Tree};
use super::labor::Labor;
use super::lists::{HostLists, List, Lists};
use super::shuffle::{Shuffle, below};
use super::{LOOKAHEAD, weighted};
use crate::Result;
use crate::backend::cuda::{GpuQueue, Grid, Module, kernel_struct};
use crate::backend::ops::{NO_KEY, Op};
use crate::base::{derive, in_pieces, windows};
use crate::memory::{Span, SpanMut};
use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// The slots that one CPU task fills.
const TASK_SLOTS: usize = 1 << 12;
/// The slots whose edges the CPU asks for, before it reads the first of them.
const GROUP_SLOTS: usize = 256;

/// Which edges of a list are drawn.
#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rule {
    All,
    /// All that have a weight above 0.
    AllWeighted,
    Distinct,
    Repeated,
    Last,
    Labor,
    /// All draws must be in one piece.
    WeightedDistinct,
    WeightedRepeated,
}

/// A request's key holds its node, its tree and its piece, from the high bits down.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct KeyFormat {
    pub tree_bits: u64,
    pub piece_bits: u64,
}
kernel_struct!(KeyFormat: tree_bits, piece_bits);

impl KeyFormat {
    /// The least key of `node`.
    pub fn first_key(self, node: u64) -> u64 {
        node << self.tree_bits << self.piece_bits
    }

    #[inline(always)]
    pub(super) fn node(self, key: u64) -> u64 {
        key >> self.piece_bits >> self.tree_bits
    }

    #[inline(always)]
    fn tree(self, key: u64) -> u64 {
        (key >> self.piece_bits) & ((1 << self.tree_bits) - 1)
    }

    #[inline(always)]
    fn piece(self, key: u64) -> u64 {
        key & ((1 << self.piece_bits) - 1)
    }
}

/// A drawn edge.
#[repr(C, align(16))]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(crate) struct Slot {
    /// The node, with its tree in the low bits, or `NO_KEY` in an empty slot.
    pub source: u64,
    pub edge_id: u64,
}
kernel_struct!(Slot: source, edge_id);

const EMPTY_SLOT: Slot = Slot {
    source: NO_KEY,
    edge_id: NO_KEY,
};

/// How one hop draws from the lists of one edge type.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Drawer {
    pub lists: Lists,
    pub trees: Span<Tree>,
    /// As [`super::FindEdges`] names them, in order.
    pub hidden: Span<u64>,
    pub format: KeyFormat,
    pub rule: Rule,
    pub fan_out: u64,
    /// The slots of a piece.
    pub width: usize,
    /// Tells these draws from those of other hops and edge types.
    pub salt: u64,
}
kernel_struct!(Drawer: lists, trees, hidden, format, rule, fan_out, width, salt);

impl Drawer {
    fn on_host(&self, work: impl FnOnce(HostDrawer)) {
        self.lists.on_host(|lists| {
            self.trees.on_host().read(|trees| {
                self.hidden.on_host().read(|hidden| {
                    work(HostDrawer {
                        settings: self,
                        lists,
                        trees,
                        hidden,
                    });
                });
            });
        });
    }

    /// The draws that a list with `len` choices gets, where that follows from their number.
    #[inline(always)]
    fn draws(&self, len: u64) -> u64 {
        match self.rule {
            Rule::All | Rule::AllWeighted => len,
            Rule::Repeated | Rule::WeightedRepeated if len > 0 => self.fan_out,
            _ => len.min(self.fan_out),
        }
    }
}

/// A [`Drawer`] that the CPU can follow.
#[derive(Clone, Copy)]
struct HostDrawer<'a> {
    settings: &'a Drawer,
    lists: HostLists<'a>,
    trees: &'a [Tree],
    hidden: &'a [u64],
}

impl<'a> HostDrawer<'a> {
    #[inline(always)]
    fn tree(&self, key: u64) -> &Tree {
        &self.trees[self.settings.format.tree(key) as usize]
    }

    #[inline(always)]
    fn choices(&self, key: u64) -> Choices<'a> {
        let list = self.lists.list(self.settings.format.node(key));
        Choices::new(list, self.tree(key), self.hidden)
    }

    /// Asks for the memory that the requests after the first of `keys` will read.
    #[inline(always)]
    fn prefetch(&self, keys: &[u64]) {
        let node_at = |index| {
            let key = keys.get(index).filter(|&&key| key != NO_KEY)?;
            Some(self.settings.format.node(*key))
        };
        if let Some(node) = node_at(LOOKAHEAD) {
            self.lists.prefetch(node);
        }
        if self.settings.rule == Rule::Labor
            && let Some(node) = node_at(LOOKAHEAD / 2)
        {
            self.lists.list(node).prefetch_for_scan();
        }
    }

    #[inline(always)]
    fn labor(&self, key: u64) -> Labor {
        Labor {
            stream: derive(self.tree(key).key, self.settings.salt),
            fan_out: self.settings.fan_out,
        }
    }

    /// Counts the pieces that the draws of each of `keys` fill.
    fn count_pieces(&self, keys: &[u64], pieces: &mut [u64]) {
        for (request, &key) in keys.iter().enumerate() {
            self.prefetch(&keys[request..]);
            let draws = match key {
                NO_KEY => 0,
                _ if self.settings.rule == Rule::Labor => self.labor(key).count(&self.choices(key)),
                _ => self.settings.draws(self.choices(key).len()),
            };
            pieces[request] = draws.div_ceil(self.settings.width as u64);
        }
    }

    /// Appends the positions of the edges in the piece that `key` names.
    #[inline(always)]
    fn draw(&self, key: u64, choices: &Choices, shuffle: &mut Shuffle, drawn: &mut Vec<u64>) {
        let Drawer {
            format,
            fan_out,
            width,
            salt,
            ..
        } = *self.settings;
        let len = choices.len();
        let first = format.piece(key) * width as u64;
        let count = self.settings.draws(len);
        let draws = first.min(count)..count.min(first + width as u64);
        let stream = derive(derive(self.tree(key).key, salt), format.node(key));
        let position = |index| choices.position(index);
        match self.settings.rule {
            Rule::Distinct if len > fan_out => {
                shuffle.start(stream, len);
                let indices = &shuffle.first(draws.end)[draws.start as usize..];
                drawn.extend(indices.iter().copied().map(position));
            }
            Rule::All | Rule::Distinct => drawn.extend(draws.map(position)),
            Rule::AllWeighted => {
                let positions = draws.map(position);
                drawn.extend(positions.filter(|&position| choices.list.weight(position) > 0));
            }
            Rule::Repeated => drawn.extend(draws.map(|draw| position(below(stream, draw, len)))),
            Rule::Last => drawn.extend(draws.map(|draw| position(len - count + draw))),
            Rule::Labor => self.labor(key).draw(choices, first as usize, width, drawn),
            Rule::WeightedDistinct => weighted::draw_distinct(choices, stream, fan_out, drawn),
            Rule::WeightedRepeated => {
                let total = weighted::visible_weight(choices);
                for draw in draws.filter(|_| total > 0) {
                    let point = below(stream, draw, total);
                    drawn.push(weighted::position_at(choices, choices.hidden(), point));
                }
            }
        }
    }

    /// Draws for a group of requests before it reads any edge, so that the reads overlap.
    fn fill(&self, keys: &[u64], slots: &mut [Slot]) {
        let Drawer { format, width, .. } = *self.settings;
        let mut shuffle = Shuffle::default();
        let mut drawn = Vec::new();
        let mut pending: Vec<Pending> = Vec::new();
        slots.fill(EMPTY_SLOT);
        for group in windows(keys.len(), GROUP_SLOTS / width) {
            for request in group.filter(|&request| keys[request] != NO_KEY) {
                self.prefetch(&keys[request..]);
                let choices = self.choices(keys[request]);
                let first = drawn.len();
                self.draw(keys[request], &choices, &mut shuffle, &mut drawn);
                for &position in &drawn[first..] {
                    choices.list.prefetch(position);
                }
                pending.push(Pending {
                    request,
                    list: choices.list,
                    drawn: first..drawn.len(),
                });
            }
            for pending in pending.drain(..) {
                let tree = format.tree(keys[pending.request]);
                let slots = &mut slots[pending.request * width..];
                for (slot, &position) in slots.iter_mut().zip(&drawn[pending.drawn]) {
                    let edge = pending.list.edge(position);
                    slot.source = edge.source << format.tree_bits | tree;
                    slot.edge_id = edge.id;
                }
            }
            drawn.clear();
        }
    }
}

/// A request whose edges have been chosen, but not read.
struct Pending<'a> {
    request: usize,
    list: List<'a>,
    drawn: Range<usize>,
}

/// Replies to `keys`. `NO_KEY`, and a list that this rank does not map, get empty slots.
#[repr(C)]
pub(crate) struct Draw {
    pub drawer: Drawer,
    pub keys: Span<u64>,
    pub slots: SpanMut<Slot>,
}
kernel_struct!(Draw: drawer, keys, slots);

impl Op for Draw {
    fn on_cpu(&self) {
        let width = self.drawer.width;
        self.drawer.on_host(|drawer| {
            in_pieces(self.keys.len(), TASK_SLOTS / width, |requests| {
                let slots = self.slots.rows(requests.clone(), width).on_host();
                let keys = self.keys.slice(requests).on_host();
                keys.read(|keys| slots.write(|slots| drawer.fill(keys, slots)));
            });
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let (kernel, grid) = match self.drawer.rule {
            Rule::Labor => ("draw_labor", Grid::warps(self.keys.len())),
            Rule::WeightedDistinct => ("draw_weighted", Grid::threads(self.keys.len())),
            _ => ("draw_slots", Grid::threads(self.slots.len())),
        };
        queue.launch(Module::Sample, kernel, grid, self)
    }
}

/// Counts the pieces that the draws of each of `keys` fill.
#[repr(C)]
pub(crate) struct CountPieces {
    pub drawer: Drawer,
    pub keys: Span<u64>,
    pub pieces: SpanMut<u64>,
}
kernel_struct!(CountPieces: drawer, keys, pieces);

impl Op for CountPieces {
    fn on_cpu(&self) {
        self.drawer.on_host(|drawer| {
            in_pieces(self.keys.len(), 512, |requests| {
                let pieces = self.pieces.slice(requests.clone()).on_host();
                let keys = self.keys.slice(requests).on_host();
                keys.read(|keys| pieces.write(|pieces| drawer.count_pieces(keys, pieces)));
            });
        });
    }

    fn on_gpu(&self, queue: &GpuQueue) -> Result<()> {
        let (kernel, grid) = match self.drawer.rule {
            Rule::Labor => ("count_labor_pieces", Grid::warps(self.keys.len())),
            _ => ("count_pieces", Grid::threads(self.keys.len())),
        };
        queue.launch(Module::Sample, kernel, grid, self)
    }
}
