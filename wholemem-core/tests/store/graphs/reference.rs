//! A plain sampler, written from `docs/graphs.md`. It copies each list, and removes what it draws.

use super::{Plain, PlainEdges, PlainNodes};
use std::collections::HashMap;

#[derive(Clone, Default)]
pub struct Relation {
    pub source_type: usize,
    pub target_type: usize,
    pub sources: Vec<i64>,
    pub targets: Vec<i64>,
    pub weights: Option<Vec<f64>>,
    pub times: Option<Vec<i64>>,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// By edge type and hop.
    pub fan_out: Vec<Vec<i64>>,
    pub seed: u64,
    pub replace: bool,
    pub labor: bool,
    pub weighted: bool,
    pub last: bool,
    pub disjoint: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub number: u64,
    /// By node type.
    pub seeds: Vec<Vec<i64>>,
    /// By node type. Empty unless the sample is temporal.
    pub times: Vec<Vec<i64>>,
    /// By edge type: the sources, and the targets.
    pub hidden: Vec<[Vec<i64>; 2]>,
}

#[derive(Clone, Copy)]
struct Edge {
    id: usize,
    source: i64,
    time: i64,
    weight: u64,
}

fn derive(key: u64, number: u64) -> u64 {
    let mut x = key.wrapping_add((number + 1).wrapping_mul(0x9e3779b97f4a7c15));
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58476d1ce4e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d049bb133111eb);
    x ^ (x >> 31)
}

fn below(stream: u64, number: usize, limit: u64) -> u64 {
    ((derive(stream, number as u64) as u128 * limit as u128) >> 64) as u64
}

fn list_of(relation: &Relation, target: i64) -> Vec<Edge> {
    let ids = (0..relation.targets.len()).filter(|&id| relation.targets[id] == target);
    let ids: Vec<usize> = ids.collect();
    let weight = |id: usize| relation.weights.as_ref().map_or(1.0, |weights| weights[id]);
    let greatest = ids.iter().map(|&id| weight(id)).fold(0.0, f64::max);
    let scale = 2f64.powi(61 - ids.len().max(1).ilog2() as i32);
    let edge = |&id: &usize| Edge {
        id,
        source: relation.sources[id],
        time: relation.times.as_ref().map_or(i64::MIN, |times| times[id]),
        weight: ((weight(id) / greatest * scale) as u64).max((weight(id) > 0.0).into()),
    };
    let mut list: Vec<Edge> = ids.iter().map(edge).collect();
    list.sort_by_key(|edge| (edge.time, edge.id));
    list
}

fn pick_by_weight(list: &[Edge], stream: u64, draw: usize) -> usize {
    let mut point = below(stream, draw, list.iter().map(|edge| edge.weight).sum());
    for (index, edge) in list.iter().enumerate() {
        if point < edge.weight {
            return index;
        }
        point -= edge.weight;
    }
    unreachable!()
}

fn draw_weighted(mut list: Vec<Edge>, count: usize, replace: bool, stream: u64) -> Vec<Edge> {
    let mut drawn = Vec::new();
    for draw in 0..count {
        let index = pick_by_weight(&list, stream, draw);
        drawn.push(list[index]);
        if !replace {
            list.remove(index);
        }
    }
    if !replace {
        drawn.sort_by_key(|edge| (edge.time, edge.id));
    }
    drawn
}

fn draw_uniform(mut list: Vec<Edge>, count: usize, replace: bool, stream: u64) -> Vec<Edge> {
    let len = list.len();
    if replace {
        let pick = |draw| list[below(stream, draw, len as u64) as usize];
        return (0..count).map(pick).collect();
    }
    for draw in 0..count {
        list.swap(
            draw,
            draw + below(stream, draw, (len - draw) as u64) as usize,
        );
    }
    list[..count].to_vec()
}

/// A node of a sample.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Node {
    id: i64,
    tree: usize,
}

struct Sampler<'a> {
    relations: &'a [Relation],
    settings: &'a Settings,
    batch: &'a Batch,
}

impl Sampler<'_> {
    fn draw(&self, hop: usize, edge_type: usize, node: Node) -> Vec<Edge> {
        let Self {
            settings, batch, ..
        } = self;
        let relation = &self.relations[edge_type];
        let weighted = settings.weighted && relation.weights.is_some();
        let time = batch.times.iter().flatten().nth(node.tree);
        let is_hidden = |edge: &Edge| {
            batch
                .hidden
                .get(edge_type)
                .is_some_and(|[sources, targets]| {
                    let mut pairs = sources.iter().zip(targets);
                    pairs.any(|pair| pair == (&edge.source, &node.id))
                })
        };
        let mut list = list_of(relation, node.id);
        list.retain(|edge| edge.time <= *time.unwrap_or(&i64::MAX) && !is_hidden(edge));
        list.retain(|edge| !weighted || edge.weight > 0);

        let len = list.len();
        let count = settings.fan_out[edge_type][hop] as usize;
        if count == usize::MAX || len == 0 || (len <= count && !settings.replace) {
            return list;
        }
        let seed_key = derive(0, settings.seed);
        if settings.labor {
            let stream = derive(derive(seed_key, 0), 1 << 63 | relation.source_type as u64);
            list.retain(|edge| below(stream, edge.source as usize, len as u64) < count as u64);
            return list;
        }
        if settings.last && relation.times.is_some() {
            return list.split_off(len - count);
        }
        let tree_key = derive(derive(seed_key, batch.number), node.tree as u64);
        let step_key = derive(tree_key, (hop as u64) << 32 | edge_type as u64);
        let stream = derive(step_key, node.id as u64);
        match weighted {
            true => draw_weighted(list, count, settings.replace, stream),
            false => draw_uniform(list, count, settings.replace, stream),
        }
    }
}

pub fn sample(relations: &[Relation], settings: &Settings, batch: &Batch) -> Plain {
    let sampler = Sampler {
        relations,
        settings,
        batch,
    };
    let disjoint = settings.disjoint || !batch.times.is_empty();
    let mut nodes = vec![Vec::new(); batch.seeds.len()];
    let mut positions = HashMap::new();
    let mut tree = 0;
    for (node_type, seeds) in batch.seeds.iter().enumerate() {
        for (position, &id) in seeds.iter().enumerate() {
            let node = Node { id, tree };
            nodes[node_type].push(node);
            positions.entry((node_type, node)).or_insert(position);
            tree += usize::from(disjoint);
        }
    }

    let mut per_hop: Vec<Vec<usize>> = nodes.iter().map(|nodes| vec![nodes.len()]).collect();
    let mut edges = vec![PlainEdges::default(); relations.len()];
    for hop in 0..settings.fan_out[0].len() {
        let ends: Vec<usize> = nodes.iter().map(Vec::len).collect();
        for (edge_type, relation) in relations.iter().enumerate() {
            let out = &mut edges[edge_type];
            let before = out.ids.len();
            let end = ends[relation.target_type];
            for target in end - per_hop[relation.target_type][hop]..end {
                let node = nodes[relation.target_type][target];
                for edge in sampler.draw(hop, edge_type, node) {
                    let source = Node {
                        id: edge.source,
                        ..node
                    };
                    let known = &mut nodes[relation.source_type];
                    let entry = positions.entry((relation.source_type, source));
                    let position = entry.or_insert_with(|| {
                        known.push(source);
                        known.len() - 1
                    });
                    out.sources.push(*position as i64);
                    out.targets.push(target as i64);
                    out.ids.push(edge.id as i64);
                }
            }
            out.per_hop.push(out.ids.len() - before);
        }
        for (node_type, end) in ends.into_iter().enumerate() {
            per_hop[node_type].push(nodes[node_type].len() - end);
        }
    }

    let plain_nodes = |(nodes, per_hop): (Vec<Node>, _)| {
        let trees = nodes.iter().map(|node| node.tree as i64);
        PlainNodes {
            ids: nodes.iter().map(|node| node.id).collect(),
            batch: trees.filter(|_| disjoint).collect(),
            per_hop,
        }
    };
    Plain {
        nodes: nodes.into_iter().zip(per_hop).map(plain_nodes).collect(),
        edges,
    }
}
