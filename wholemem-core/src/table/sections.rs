//! A table that holds several named ones back to back, as a collection's does.

use super::Table;
use crate::backend::ops::{Fault, Feature, Few, Ids, JoinIds};
use crate::backend::{Array, ArrayMut, Queue};
use crate::base::DType;
use crate::group::Options;
use crate::memory::{Carver, SpanMut};
use crate::storage::Section;
use crate::{Error, Result};
use wholemem_comm::{ensure, error};

/// For the Python package: the ids of one section, and their bags.
pub struct FeatureIds<'a> {
    /// Its index.
    pub section: usize,
    /// They count from the section's first row.
    pub ids: Array<'a>,
    /// They rise from `origin` by the number of ids. Without them, the bags have one size.
    pub offsets: Option<Array<'a>>,
    /// The first offset.
    pub origin: i64,
    /// The number of bags.
    pub bags: usize,
}

fn as_ids(array: Array, what: &str, queue: &Queue) -> Result<Ids> {
    array.check_integers(what, queue)?;
    ensure!(
        array.is_in(queue),
        InvalidInput,
        "the {what} must lie in the group's memory"
    );
    Ok(Ids::new(array.bytes, array.dtype, false))
}

fn as_output(array: ArrayMut, len: usize, queue: &Queue) -> Result<SpanMut<i64>> {
    let ArrayMut(out) = array;
    ensure!(
        out.is_in(queue) && out.dtype == DType::I64 && out.len() == len,
        InvalidInput,
        "the output must be {len} int64 in the group's memory"
    );
    Ok(out.bytes.cast())
}

impl Table {
    /// For the Python package: divides the rows among sections of these names and sizes, once.
    #[doc(hidden)]
    pub fn set_sections(&self, sizes: Vec<(String, u64)>) -> Result<()> {
        let mut sections = Vec::new();
        let mut first_row = 0;
        for (name, rows) in sizes {
            sections.push(Section {
                name,
                first_row,
                rows,
            });
            first_row += rows;
        }
        let is_set = first_row == self.rows() && self.spec().sections.set(sections).is_ok();
        ensure!(is_set, InvalidInput, "the sections do not fit the table");
        Ok(())
    }

    /// For the Python package: writes the `features` as one batch of the table's `ids`, and if it
    /// is pooled its `offsets`. The call that gets those names the section of a bad one.
    #[doc(hidden)]
    pub fn join_ids(
        &self,
        features: &[FeatureIds],
        ids: ArrayMut,
        offsets: Option<ArrayMut>,
        options: &Options,
    ) -> Result<()> {
        let queue = self.group.queue_for(options);
        // An empty feature comes first, so that there always is one.
        let mut listed = vec![Feature::default()];
        let mut first_id = 0;
        let mut first_bag = 0;
        for given in features {
            let feature = Feature {
                first_id,
                first_bag,
                ..self.feature(given, offsets.is_some(), &queue)?
            };
            first_id += feature.ids.len();
            first_bag += feature.bags;
            listed.push(feature);
        }
        let layout = |carver: &mut Carver| carver.take(listed.len());
        let (_scratch, space) = self.group.scratch().borrow(&queue, layout)?;
        let offsets = offsets.map(|offsets| as_output(offsets, first_bag + 1, &queue));
        queue.run(&JoinIds {
            features: Few::new(&queue, &listed, space)?,
            ids: as_output(ids, first_id, &queue)?,
            offsets: offsets.transpose()?.unwrap_or_default(),
        })
    }

    /// For the Python package: the error for a bad id or offset, which may be one of a section.
    #[doc(hidden)]
    pub fn explain(&self, value: i64, position: u64, is_offset: bool) -> Error {
        self.spec().explain(Fault {
            table: self.name().number,
            value,
            position,
            is_offset: is_offset.into(),
        })
    }

    fn feature(&self, given: &FeatureIds, is_pooled: bool, queue: &Queue) -> Result<Feature> {
        let sections = self.spec().sections.get();
        let section = sections.and_then(|sections| sections.get(given.section));
        let section = section.ok_or_else(|| error!(InvalidInput, "there is no such section"))?;
        let ids = as_ids(given.ids, "ids", queue)?;
        let offsets = given
            .offsets
            .map(|offsets| as_ids(offsets, "offsets", queue));
        let offsets = offsets.transpose()?;
        let bags = if is_pooled { given.bags } else { 0 };
        let size = ids.len().checked_div(bags).unwrap_or(0);
        let fills_bags = match offsets {
            Some(offsets) => offsets.len() == bags + 1 && (bags > 0 || ids.len() == 0),
            None => size * bags == ids.len(),
        };
        ensure!(
            fills_bags || !is_pooled,
            InvalidInput,
            "the {} ids of {:?} do not make {bags} bags",
            ids.len(),
            section.name
        );
        Ok(Feature {
            section: given.section as u64,
            first_row: section.first_row,
            rows: section.rows,
            ids,
            offsets: offsets.unwrap_or_default(),
            origin: given.origin,
            size,
            bags,
            ..Feature::default()
        })
    }
}
