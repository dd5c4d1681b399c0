package trace

// Track is a rank's row for one operation at a time. The nil Track records nothing.
type Track struct {
	recorder *Recorder
	id       int

	// The recorder's lock guards the rest.
	busy  bool
	named [rows]bool
	// The operation between Begin and End, and whether the trace has its beginning.
	name         string
	start        int64
	beginWritten bool
}

// Row is a line of a track. Copies have their own, as they overlap the operation's other work.
type Row int

// The rows.
const (
	Operation Row = iota
	Download
	Upload
	rows
)

// String names the row.
func (r Row) String() string { return [rows]string{"operations", "download", "upload"}[r] }

// Begin starts an operation, on the first track that no other is on.
func (r *Recorder) Begin(name string) *Track {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.busy < len(r.tracks) && r.tracks[r.busy].busy {
		r.busy++
	}
	if r.busy == len(r.tracks) {
		r.tracks = append(r.tracks, &Track{recorder: r, id: r.busy})
	}
	t := r.tracks[r.busy]
	t.busy, t.name, t.start, t.beginWritten = true, name, r.now(), false
	return t
}

// End records the operation, and frees the track for another.
func (t *Track) End(details map[string]any) {
	r, now := t.recorder, t.Now()
	r.mu.Lock()
	defer r.mu.Unlock()
	if t.beginWritten {
		t.add(Operation, event{phase: finish, name: t.name, start: now, details: details})
	} else {
		t.add(Operation, event{phase: complete, name: t.name, start: t.start, end: now, details: details})
	}
	t.busy, r.busy = false, min(r.busy, t.id)
}

// writeRunning writes the beginnings of operations that began by cutoff, so that the trace has those
// that never end.
func (r *Recorder) writeRunning(cutoff int64) {
	for _, t := range r.tracks {
		if t.busy && !t.beginWritten && t.start <= cutoff {
			t.beginWritten = true
			t.add(Operation, event{phase: begin, name: t.name, start: t.start})
		}
	}
}

// Now returns the time for the start of a span.
func (t *Track) Now() int64 {
	if t == nil {
		return 0
	}
	return t.recorder.now()
}

// Span records a part of an operation that began at start and ends now.
func (t *Track) Span(name string, start int64) {
	if t != nil {
		t.Record(Operation, name, start, nil)
	}
}

// Record records, on any row and with details, something that began at start and ends now.
func (t *Track) Record(row Row, name string, start int64, details map[string]any) {
	if t == nil {
		return
	}
	end := t.Now()
	t.recorder.mu.Lock()
	defer t.recorder.mu.Unlock()
	t.add(row, event{phase: complete, name: name, start: start, end: end, details: details})
}

func (t *Track) add(row Row, e event) {
	e.thread = t.id*int(rows) + int(row) + 1
	if !t.named[row] {
		t.named[row] = true
		t.recorder.add(event{phase: metadata, name: "thread_name", thread: e.thread, details: map[string]any{"name": row.String()}})
	}
	t.recorder.add(e)
}
