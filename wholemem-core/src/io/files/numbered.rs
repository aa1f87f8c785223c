//! Checks on files with numbered names. A part that is missing or out of order would shift the ids
//! of the rows after it.

use crate::{Error, Result};
use glob::Pattern;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use wholemem_comm::{ensure, error};

/// The most absent parts that are looked for, since a name may claim any count.
const MAX_ABSENT: usize = 100_000;

/// A way to write "part 3 of 8" in a name.
struct Style {
    before_number: &'static str,
    before_count: &'static str,
    /// Whether the number is padded with zeros to the width of the count.
    padded: bool,
}

const STYLES: [Style; 2] = [
    // `x_part_3_of_8`, as WholeGraph writes it.
    Style {
        before_number: "_part_",
        before_count: "_of_",
        padded: false,
    },
    // `x-00003-of-00008`.
    Style {
        before_number: "-",
        before_count: "-of-",
        padded: true,
    },
];

/// The path of a numbered part, taken apart.
#[derive(Clone, Copy)]
struct PartName<'a> {
    style: &'static Style,
    /// Everything before the number, including the folder.
    prefix: &'a str,
    number: u64,
    /// The number of parts, as it is written.
    count: &'a str,
    /// Everything after the count.
    ending: &'a str,
}

/// What the names of one set's parts have in common, whichever folders they are in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Family<'a> {
    /// The prefix without the folder.
    stem: &'a str,
    count: &'a str,
    ending: &'a str,
}

impl<'a> PartName<'a> {
    fn parse(path: &'a Path) -> Option<Self> {
        let path = path.to_str()?;
        STYLES.iter().find_map(|style| Self::parse_as(path, style))
    }

    fn parse_as(path: &'a str, style: &'static Style) -> Option<Self> {
        let is_digit = |character: char| character.is_ascii_digit();
        let (head, tail) = path.rsplit_once(style.before_count)?;
        let prefix = head.trim_end_matches(is_digit);
        let number = head[prefix.len()..].parse().ok()?;
        let ending = tail.trim_start_matches(is_digit);
        let count = &tail[..tail.len() - ending.len()];

        let names_a_folder = ending.contains('/');
        if names_a_folder || !prefix.ends_with(style.before_number) || count.parse::<u64>().is_err()
        {
            return None;
        }
        Some(Self {
            style,
            prefix,
            number,
            count,
            ending,
        })
    }

    fn family(&self) -> Family<'a> {
        // Some writers end each name with a hash of the file.
        let ends_with_hash = self.ending.starts_with('-');
        Family {
            stem: self.prefix.rsplit('/').next().unwrap_or(self.prefix),
            count: self.count,
            ending: if ends_with_hash { "-" } else { self.ending },
        }
    }

    /// The path that the part `number` of the same set would have.
    fn path_of(&self, number: u64) -> String {
        let width = if self.style.padded {
            self.count.len()
        } else {
            0
        };
        format!(
            "{}{number:0width$}{}{}{}",
            self.prefix, self.style.before_count, self.count, self.ending
        )
    }
}

/// For each folder, the patterns of file names that it was searched with.
#[derive(Default)]
pub(super) struct Globs(BTreeMap<PathBuf, BTreeSet<Pattern>>);

impl Globs {
    /// Notes that the name of `found` has matched `pattern`.
    pub fn add(&mut self, found: &Path, pattern: &Pattern) {
        let folder = found.with_file_name("");
        self.0.entry(folder).or_default().insert(pattern.clone());
    }

    fn would_match(&self, path: &Path) -> bool {
        let folder = path.with_file_name("");
        let Some(patterns) = self.0.get(&folder) else {
            return false;
        };
        let name = Path::new(path.file_name().unwrap_or_default());
        patterns.iter().any(|pattern| pattern.matches_path(name))
    }
}

/// The parts of one set that are to be loaded.
struct NumberedSet<'a> {
    first: PartName<'a>,
    /// In the order of the files.
    numbers: Vec<u64>,
}

impl NumberedSet<'_> {
    /// A list may choose the parts and their order. But an order like 1, 10, 2 is a mistake.
    fn check_order(&self) -> Result<()> {
        if self.numbers.len() < 3 || self.numbers.is_sorted() {
            return Ok(());
        }
        let sorted_as_text = self
            .numbers
            .is_sorted_by_key(|&number| self.first.path_of(number));
        ensure!(
            !sorted_as_text,
            InvalidInput,
            "the parts of {}* are sorted as text, which puts 10 before 2: list them by number, or \
             give the glob",
            self.first.prefix
        );
        Ok(())
    }

    /// A list may skip a part. But if that part does not exist, the list probably came from a
    /// search of an incomplete set.
    fn check_gaps(&self) -> Result<()> {
        for pair in self.numbers.windows(2) {
            let expected = pair[0].saturating_add(1);
            let is_skipped = pair[1] > expected && !self.numbers.contains(&expected);
            if !is_skipped {
                continue;
            }
            let path = self.first.path_of(expected);
            if !Path::new(&path).exists() {
                return Err(missing(&path));
            }
        }
        Ok(())
    }

    /// Checks that the set has every part that one of `globs` would have matched.
    fn check_complete(&self, globs: &Globs) -> Result<()> {
        let count: u64 = self.first.count.parse().unwrap_or(0);
        let present: BTreeSet<u64> = self.numbers.iter().copied().collect();
        let counts_from_one = present.contains(&count) && !present.contains(&0);
        let expected = if counts_from_one {
            1..count.saturating_add(1)
        } else {
            0..count
        };
        let absent = expected.filter(|number| !present.contains(number));
        for number in absent.take(MAX_ABSENT) {
            // Even if the part exists by now, the search missed it. That happens during an export.
            let path = self.first.path_of(number);
            if globs.would_match(Path::new(&path)) {
                return Err(error!(
                    Io,
                    "{}; to load only some parts, list them",
                    missing(&path)
                ));
            }
        }
        Ok(())
    }
}

fn missing(path: &str) -> Error {
    error!(
        Io,
        "{path} is missing, so the table would lack its rows, and later rows would get wrong ids"
    )
}

/// Groups `parts` into sets. One set may be spread over several folders. But if a number occurs
/// twice in a family, each folder holds a set of its own.
fn group_into_sets<'a>(parts: &[PartName<'a>]) -> Vec<NumberedSet<'a>> {
    let mut seen = BTreeSet::new();
    let mut with_repeats = BTreeSet::new();
    for part in parts {
        let is_new = seen.insert((part.family(), part.number));
        if !is_new {
            with_repeats.insert(part.family());
        }
    }

    let mut sets = BTreeMap::new();
    for part in parts {
        let family = part.family();
        let own_prefix = with_repeats.contains(&family).then_some(part.prefix);
        let set = sets.entry((family, own_prefix)).or_insert(NumberedSet {
            first: *part,
            numbers: Vec::new(),
        });
        set.numbers.push(part.number);
    }
    sets.into_values().collect()
}

/// Checks all the files of a load. `globs` are the patterns that found some of them.
pub(super) fn check<'a>(paths: impl Iterator<Item = &'a Path>, globs: &Globs) -> Result<()> {
    let parts: Vec<PartName> = paths.filter_map(PartName::parse).collect();
    for set in group_into_sets(&parts) {
        set.check_order()?;
        set.check_gaps()?;
        set.check_complete(globs)?;
    }
    Ok(())
}

/// Refuses the matches of a glob that has caught both an old set and a new one.
pub(super) fn check_unmixed(paths: &[PathBuf]) -> Result<()> {
    let mut first_by_prefix = BTreeMap::new();
    for part in paths.iter().filter_map(|path| PartName::parse(path)) {
        let first = first_by_prefix.entry(part.prefix).or_insert(part);
        ensure!(
            first.family() == part.family(),
            InvalidInput,
            "{} and {} belong to different sets of parts: choose one set, or list the files",
            first.path_of(first.number),
            part.path_of(part.number)
        );
    }
    Ok(())
}

/// If Dask wrote these parts, checks that they run from `part.0.parquet` on without a gap.
pub(super) fn check_dask(sorted_parts: &[PathBuf]) -> Result<()> {
    let mut numbers = Vec::new();
    for part in sorted_parts {
        match dask_number(part) {
            Some(number) => numbers.push(number),
            None => return Ok(()),
        }
    }
    for (expected, number) in numbers.into_iter().enumerate() {
        if number != expected {
            let path = sorted_parts[expected].with_file_name(format!("part.{expected}.parquet"));
            return Err(missing(&path.to_string_lossy()));
        }
    }
    Ok(())
}

/// The 7 of `part.7.parquet`.
fn dask_number(path: &Path) -> Option<usize> {
    let name = path.file_name()?.to_str()?;
    let digits = name.strip_prefix("part.")?.strip_suffix(".parquet")?;
    digits.parse().ok()
}
