//! Shares the stripes out evenly, and moves as few as it can when the takers change.

/// For each stripe, the node or zone that has it.
#[derive(Default, Clone)]
pub struct Deal(Vec<Option<usize>>);

impl Deal {
    /// Only `takers` get stripes, and only `keepers` keep those that they have.
    pub fn update(&mut self, stripes: u8, takers: &[usize], keepers: &[usize]) {
        self.0.resize(stripes.into(), None);
        for owner in &mut self.0 {
            owner.take_if(|owner| !keepers.contains(owner));
        }
        for stripe in 0..self.0.len() {
            let count = |owner: usize| self.mask(owner).count_ones();
            let Some(poorest) = takers.iter().copied().min_by_key(|&taker| count(taker)) else { return };
            if self.0[stripe].is_none_or(|owner| count(owner) > count(poorest) + 1) {
                self.0[stripe] = Some(poorest);
            }
        }
    }

    /// One bit for each stripe that `owner` has.
    pub fn mask(&self, owner: usize) -> u16 {
        let stripes = self.0.iter().enumerate().filter(|&(_, &other)| other == Some(owner));
        stripes.fold(0, |mask, (stripe, _)| mask | 1 << stripe)
    }

    pub fn owners(&self) -> Vec<usize> {
        let mut owners: Vec<_> = self.0.iter().flatten().copied().collect();
        owners.sort_unstable();
        owners.dedup();
        owners
    }
}
