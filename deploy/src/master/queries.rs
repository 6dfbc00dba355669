//! Logs and results stay on the workers, and the master relays them.

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::{Seconds, name::Name};
use strew_tracker::SessionId;

use super::{Action, Master};
use crate::{
    app::RunId,
    messages::{Answer, Chunk, Cursor, LOG_BYTES_MAX, Piece, RESULT_RUNS_MAX, ToWorker},
};

/// The workers that one question goes to share this much.
const ANSWER_BYTES: usize = 8 << 20;
const QUERY_TIMEOUT: Seconds = 3.0;

/// A question that workers have yet to answer. A session has one at most.
pub struct Query {
    session: SessionId,
    awaited: BTreeSet<Name>,
    /// What has come so far.
    answer: Answer,
    deadline: Seconds,
}

/// What each worker in reach is asked for.
type Shares<T> = BTreeMap<(Name, SessionId), Vec<T>>;

impl Master {
    pub(super) fn ask_for_logs(&mut self, session: SessionId, cursors: Vec<Cursor>, now: Seconds) {
        let shares = self.share(cursors, |cursor| cursor.run);
        let (query, bytes) = self.start_query(session, &shares, Answer::Logs(Vec::new()), now);
        for ((_, worker), cursors) in shares {
            self.tell(worker, ToWorker::ReadLogs { query, cursors, bytes_max: bytes.min(LOG_BYTES_MAX) });
        }
    }

    pub(super) fn ask_for_results(
        &mut self,
        session: SessionId,
        offsets: Vec<(RunId, u64)>,
        bytes_max: u32,
        now: Seconds,
    ) {
        let mut refused = Vec::new();
        let mut asked = Vec::new();
        for (run, offset) in offsets.into_iter().take(RESULT_RUNS_MAX) {
            match self.why_no_results(run) {
                Some(why) => refused.push(Piece { run, offset, bytes: Err(why.into()) }),
                None => asked.push((run, offset)),
            }
        }
        let shares = self.share(asked, |&(run, _)| run);
        let (query, bytes) = self.start_query(session, &shares, Answer::Results(refused), now);
        for ((_, worker), offsets) in shares {
            self.tell(worker, ToWorker::ReadResults { query, offsets, bytes_max: bytes.min(bytes_max) });
        }
    }

    fn why_no_results(&self, id: RunId) -> Option<&'static str> {
        let Some(run) = self.run(id) else { return Some("the master no longer knows of it") };
        match self.workers.get(&run.worker) {
            _ if run.state.is_active() => Some("it is still running"),
            None => Some("its worker is gone"),
            Some(member) if member.is_dead => Some("its worker is down"),
            Some(member) if !member.knows_options => Some("its worker's strew keeps no results; upgrade it"),
            Some(_) => None,
        }
    }

    fn share<T>(&self, items: Vec<T>, run_of: impl Fn(&T) -> RunId) -> Shares<T> {
        let mut shares = Shares::new();
        for item in items {
            if let Some(run) = self.run(run_of(&item))
                && let Some(worker) = self.workers.get(&run.worker).and_then(|member| member.session)
            {
                shares.entry((run.worker.clone(), worker)).or_default().push(item);
            }
        }
        shares
    }

    /// Returns its number, and the bytes that each worker may answer with.
    fn start_query<T>(
        &mut self,
        session: SessionId,
        shares: &Shares<T>,
        answer: Answer,
        now: Seconds,
    ) -> (u64, u32) {
        self.end_queries(|query| query.session == session);
        self.queries_made += 1;
        let awaited = shares.keys().map(|(name, _)| name.clone()).collect();
        self.queries
            .insert(self.queries_made, Query { session, awaited, answer, deadline: now + QUERY_TIMEOUT });
        (self.queries_made, (ANSWER_BYTES / shares.len().max(1)) as u32)
    }

    pub(super) fn relay_logs(&mut self, query: u64, worker: &Name, mut chunks: Vec<Chunk>) {
        chunks.retain(|chunk| self.is_run_on(chunk.run, worker));
        if let Some(Answer::Logs(all)) = self.answer_awaiting(query, worker) {
            all.extend(chunks);
        }
    }

    pub(super) fn relay_results(&mut self, query: u64, worker: &Name, mut pieces: Vec<Piece>) {
        pieces.retain(|piece| self.is_run_on(piece.run, worker));
        if let Some(Answer::Results(all)) = self.answer_awaiting(query, worker) {
            all.extend(pieces);
        }
    }

    /// A worker speaks for its own runs alone.
    fn is_run_on(&self, id: RunId, worker: &Name) -> bool {
        self.run(id).is_some_and(|run| run.worker == *worker)
    }

    /// Each worker adds to an answer once.
    fn answer_awaiting(&mut self, query: u64, worker: &Name) -> Option<&mut Answer> {
        let query = self.queries.get_mut(&query)?;
        query.awaited.remove(worker).then_some(&mut query.answer)
    }

    pub(super) fn review_queries(&mut self, now: Seconds) {
        self.end_queries(|query| query.awaited.is_empty() || query.deadline <= now);
    }

    fn end_queries(&mut self, is_over: impl Fn(&Query) -> bool) {
        for (_, query) in self.queries.extract_if(.., |_, query| is_over(query)) {
            self.out.push(Action::Answer(query.session, query.answer));
        }
    }
}
