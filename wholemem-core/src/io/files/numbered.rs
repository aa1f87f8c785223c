//! FileSet whose names number them. One that is missing, or out of order, would shift the ids of rows.

use crate::{Error, Result};
use glob::Pattern;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use wholemem_comm::{ensure, error};

/// Files that are named `x_part_3_of_8`, as WholeGraph does, or `x-00003-of-00008`, with any ending.
struct NumberedSet<'a> {
    /// Up to the number, with the folder.
    prefix: &'a str,
    /// What stands between the two numbers.
    link: &'static str,
    /// The number of parts, as it is written.
    count: &'a str,
    ending: &'a str,
    /// The numbers of the files, in their order.
    numbers: Vec<u64>,
}

/// The patterns of file names with which each folder was searched.
#[derive(Default)]
pub(super) struct Globs(BTreeMap<PathBuf, BTreeSet<Pattern>>);

impl Globs {
    /// Notes that the name of `found` has matched `pattern`.
    pub fn add(&mut self, found: &Path, pattern: &Pattern) {
        self.0
            .entry(found.with_file_name(""))
            .or_default()
            .insert(pattern.clone());
    }

    fn would_match(&self, path: &Path) -> bool {
        let name = Path::new(path.file_name().unwrap_or_default());
        self.0
            .get(&path.with_file_name(""))
            .into_iter()
            .flatten()
            .any(|pattern| pattern.matches_path(name))
    }
}

fn without_folder(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn missing(name: &str) -> Error {
    error!(
        Io,
        "{name} is missing, so the table would lack rows, and those of later parts would get other ids"
    )
}

impl<'a> NumberedSet<'a> {
    fn of(path: &'a Path) -> Option<Self> {
        let is_digit = |c: char| c.is_ascii_digit();
        [("_part_", "_of_"), ("-", "-of-")]
            .into_iter()
            .find_map(|(lead, link)| {
                let (head, tail) = path.to_str()?.rsplit_once(link)?;
                let prefix = head.trim_end_matches(is_digit);
                let ending = tail.trim_start_matches(is_digit);
                let count = &tail[..tail.len() - ending.len()];
                let numbers = vec![head[prefix.len()..].parse().ok()?];
                let numbered =
                    prefix.ends_with(lead) && count.parse::<u64>().is_ok() && !ending.contains('/');
                numbered.then_some(Self {
                    prefix,
                    link,
                    count,
                    ending,
                    numbers,
                })
            })
    }

    /// What the parts of one set have in common, wherever they lie.
    fn kind(&self) -> (&'a str, &'a str, &'a str) {
        // Some writers end each name with a hash of the file.
        let ending = if self.ending.starts_with('-') {
            "-"
        } else {
            self.ending
        };
        (without_folder(self.prefix), self.count, ending)
    }

    fn name(&self, number: u64) -> String {
        let Self {
            prefix,
            link,
            count,
            ending,
            ..
        } = self;
        let width = if *link == "-of-" { count.len() } else { 0 };
        format!("{prefix}{number:0width$}{link}{count}{ending}")
    }

    /// A part that one of `globs` would have matched must be there.
    fn check_complete(&self, globs: &Globs) -> Result<()> {
        let count: u64 = self.count.parse().unwrap_or(0);
        let given: BTreeSet<u64> = self.numbers.iter().copied().collect();
        // Some writers count from 1.
        let first = u64::from(given.contains(&count) && !given.contains(&0));
        let absent = (first..count.saturating_add(first)).filter(|number| !given.contains(number));
        let mut names = absent.take(MAX_ABSENT).map(|number| self.name(number));
        // One that exists by now was away during the search, as in an export.
        match names.find(|name| globs.would_match(Path::new(name))) {
            Some(name) => Err(error!(
                Io,
                "{}; to load only some parts, list them",
                missing(&name)
            )),
            None => Ok(()),
        }
    }

    /// A list may choose parts, and their order. It is refused where it looks like a glob that went wrong.
    fn check_as_listed(&self) -> Result<()> {
        let sorted_as_text = self.numbers.is_sorted_by_key(|&number| self.name(number));
        ensure!(
            self.numbers.is_sorted() || !sorted_as_text || self.numbers.len() < 3,
            InvalidInput,
            "the parts of {}* are sorted as text, which puts 10 before 2: list them by number, or give the glob",
            self.prefix
        );
        let gaps = self
            .numbers
            .windows(2)
            .filter(|pair| pair[1].saturating_sub(pair[0]) > 1);
        let mut skipped = gaps
            .map(|pair| pair[0] + 1)
            .filter(|number| !self.numbers.contains(number));
        match skipped.find(|&number| !Path::new(&self.name(number)).exists()) {
            Some(number) => Err(missing(&self.name(number))),
            None => Ok(()),
        }
    }
}

/// The absent parts that are looked for. A name may claim any count.
const MAX_ABSENT: usize = 100_000;

/// The sets among `paths`. One set may be spread over folders; where a number repeats, each has its own.
fn sets<'a>(paths: impl Iterator<Item = &'a Path>) -> Vec<NumberedSet<'a>> {
    let parts: Vec<NumberedSet> = paths.filter_map(NumberedSet::of).collect();
    let mut seen = BTreeSet::new();
    let repeated: BTreeSet<_> = parts
        .iter()
        .filter(|part| !seen.insert((part.kind(), part.numbers[0])))
        .map(NumberedSet::kind)
        .collect();
    let mut sets = BTreeMap::<_, NumberedSet>::new();
    for part in parts {
        let place = repeated.contains(&part.kind()).then_some(part.prefix);
        let number = part.numbers[0];
        sets.entry((part.kind(), place))
            .and_modify(|set| set.numbers.push(number))
            .or_insert(part);
    }
    sets.into_values().collect()
}

/// Checks all the files of a load, some of which `globs` have found.
pub(super) fn check<'a>(paths: impl Iterator<Item = &'a Path>, globs: &Globs) -> Result<()> {
    sets(paths).iter().try_for_each(|set| {
        set.check_as_listed()
            .and_then(|()| set.check_complete(globs))
    })
}

/// Refuses the matches of a glob that has caught an old set beside a new one.
pub(super) fn check_unmixed(paths: &[PathBuf]) -> Result<()> {
    let mut firsts = BTreeMap::new();
    for part in paths.iter().filter_map(|path| NumberedSet::of(path)) {
        let name = part.name(part.numbers[0]);
        let (kind, first) = firsts
            .entry(part.prefix)
            .or_insert((part.kind(), name.clone()));
        ensure!(
            *kind == part.kind(),
            InvalidInput,
            "{first} and {name} belong to different sets of parts: choose one set, or list the files"
        );
    }
    Ok(())
}

/// Dask numbers the parts of a folder without a gap, from `part.0.parquet` on.
pub(super) fn check_dask(sorted_parts: &[PathBuf]) -> Result<()> {
    let number = |part: &PathBuf| {
        part.file_name()?
            .to_str()?
            .strip_prefix("part.")?
            .strip_suffix(".parquet")?
            .parse::<usize>()
            .ok()
    };
    let numbers: Option<Vec<usize>> = sorted_parts.iter().map(number).collect();
    match numbers
        .unwrap_or_default()
        .iter()
        .enumerate()
        .position(|(place, &number)| place != number)
    {
        Some(gap) => Err(missing(
            &sorted_parts[gap]
                .with_file_name(format!("part.{gap}.parquet"))
                .to_string_lossy(),
        )),
        None => Ok(()),
    }
}
