//! The first pass, which checks the edges and finds how many nodes they need.

use super::edges::{EdgeArrays, Input};
use super::passes::{Stage, WINDOW_EDGES, start_reader};
use crate::backend::ops::NO_KEY;
use crate::backend::ops::graph::{Findings, Survey};
use crate::backend::{Array, Queue};
use crate::base::{MAX_ROWS, windows};
use crate::group::{Collective, Group};
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::hash::Hasher;
use twox_hash::XxHash3_64;
use wholemem_comm::{ensure, error};

/// The nodes at one end of the edges.
pub(super) struct End {
    /// Their number, unless it is left to the edges.
    pub nodes: Option<u64>,
    /// Their type, as it follows a noun in a message.
    pub of_type: String,
}

impl End {
    fn limit(&self) -> u64 {
        self.nodes.unwrap_or(MAX_ROWS)
    }

    fn check(&self, role: &str, node: i64) -> Result<()> {
        let range = match self.nodes {
            Some(nodes) => format!("{nodes} nodes{}", self.of_type),
            None => format!("node ids, which run from 0 to below {MAX_ROWS}"),
        };
        ensure!(
            (node as u64) < self.limit(),
            OutOfRange,
            "the {role} {node} is out of range for {range}"
        );
        Ok(())
    }
}

/// What the edges of all ranks have shown.
pub(super) struct Surveyed {
    /// One more than the greatest source.
    pub source_nodes: u64,
    pub target_nodes: u64,
    /// The edges, without their reverses.
    pub given: u64,
    /// The id of this rank's first.
    pub first_id: u64,
}

#[derive(Serialize, Deserialize)]
struct Report {
    edges: u64,
    source_nodes: u64,
    target_nodes: u64,
    checksum: u64,
}

struct Surveyor<'a> {
    group: &'a Group,
    input: &'a Input<'a>,
    source: &'a End,
    target: &'a End,
}

impl Surveyor<'_> {
    /// Runs where the edges lie, so that they need not move. `first` is the first one's index.
    fn add(&self, arrays: EdgeArrays, first: usize, findings: Findings) -> Result<Findings> {
        let queue = arrays.sources.queue(&self.group.queue());
        let scratch = self.group.scratch();
        let (_lease, report) = scratch.borrow(&queue, |carver| carver.take(1))?;
        queue.put(&[findings], report)?;
        let mut stage = Stage::new(self.group, queue);
        queue.run(&Survey {
            edges: stage.window(arrays, first as u64)?,
            source_limit: self.source.limit(),
            // Edges in CSC order have no targets to check.
            target_limit: arrays.targets.map_or(u64::MAX, |_| self.target.limit()),
            findings: report,
        })?;
        let findings: Findings = queue.to_vec(report.shared())?[0];
        if findings.first_bad == NO_KEY {
            return Ok(findings);
        }
        let index = findings.first_bad as usize;
        let (Ok(error) | Err(error)) = self.explain(arrays.slice(index..index + 1));
        Err(error.prefixed(self.input.source.locate(first + index)))
    }

    /// What is wrong with one edge.
    fn explain(&self, edge: EdgeArrays) -> Result<Error> {
        let queue: Queue = self.group.queue();
        let node = |array: Array| Ok::<i64, Error>(queue.cast_to_vec(array)?[0]);
        self.source.check("source", node(edge.sources)?)?;
        if let Some(targets) = edge.targets {
            self.target.check("target", node(targets)?)?;
        }
        let weight: f64 = queue.cast_to_vec(edge.weights.unwrap_or(edge.sources))?[0];
        Ok(error!(
            InvalidInput,
            "the weight is {weight}, but weights must be finite and not negative"
        ))
    }
}

/// Collective.
pub(super) fn survey(
    call: &Collective,
    input: &Input,
    source: &End,
    target: &End,
) -> Result<Surveyed> {
    let group = call.group();
    let surveyor = Surveyor {
        group,
        input,
        source,
        target,
    };
    let len = input.source.len();
    let mut reader = start_reader(call, input)?;
    let mut findings = Findings::NONE;
    let steps = windows(len, WINDOW_EDGES).map(|edges| {
        findings = surveyor.add(reader.read(edges.clone())?, edges.start, findings)?;
        Ok(16 * edges.len() as u64)
    });
    call.run_steps("checking", 16 * len as u64, steps)?;

    let reports = call.all_gather(&Report {
        edges: len as u64,
        source_nodes: findings.source_nodes,
        target_nodes: findings.target_nodes,
        checksum: findings.checksum,
    })?;
    let greatest = |field: fn(&Report) -> u64| reports.iter().map(field).max().unwrap_or(0);
    let edges_of = |reports: &[Report]| reports.iter().map(|report| report.edges).sum();
    let mut surveyed = Surveyed {
        source_nodes: greatest(|report| report.source_nodes),
        target_nodes: greatest(|report| report.target_nodes),
        given: len as u64,
        first_id: 0,
    };
    if input.is_part {
        surveyed.given = edges_of(&reports);
        surveyed.first_id = edges_of(&reports[..group.rank()]);
    } else {
        call.try_all(|| check_alike(&reports))?;
    }
    Ok(surveyed)
}

fn check_alike(reports: &[Report]) -> Result<()> {
    let first = &reports[0];
    for (rank, report) in reports.iter().enumerate() {
        ensure!(
            report.edges == first.edges && report.checksum == first.checksum,
            Mismatch,
            "the {} edges of rank {rank} are not the {} of rank 0: give every rank the same edges \
             in the same order, or give each a part, as local edges",
            report.edges,
            first.edges
        );
    }
    Ok(())
}

/// For an array of integers by node. Collective.
pub(super) fn check_same_on_all_ranks(
    call: &Collective,
    what: &str,
    values: Option<Array>,
) -> Result<()> {
    let Some(values) = values.filter(|_| call.group().size() > 1) else {
        return Ok(());
    };
    let queue = call.group().queue();
    let own = call.try_all(|| {
        let mut hasher = XxHash3_64::new();
        for window in windows(values.len(), WINDOW_EDGES) {
            let window: Vec<i64> = queue.cast_to_vec(values.rows(window, 1))?;
            hasher.write(bytemuck::cast_slice(&window));
        }
        Ok(hasher.finish())
    })?;
    let checksums = call.all_gather(&own)?;
    let differs = checksums.iter().position(|&other| other != checksums[0]);
    call.try_all(|| match differs {
        Some(rank) => Err(error!(
            Mismatch,
            "the {what} of rank {rank} are not those of rank 0: every rank gives all of them"
        )),
        None => Ok(()),
    })
}
