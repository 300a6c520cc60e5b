package main

// A result is how an estimate stands to a target. They are in order from worst to best.
type result int

const (
	unknown   result = iota // there is no figure
	missed                  // the whole interval is short of the target
	undecided               // the interval spans it
	met                     // the whole interval is past it
)

func (r result) String() string { return [...]string{"unknown", "MISSED", "undecided", "met"}[r] }

func (m metric) hold(e estimate, target float64) result {
	low, high := m.atLeast(e.low, target), m.atLeast(e.high, target)
	switch {
	case !e.known():
		return unknown
	case low && high:
		return met
	case !low && !high:
		return missed
	}
	return undecided
}

// A verdict holds a row's results against its target.
type verdict struct {
	rival    string // the one that we do worst against
	estimate        // what the target applies to
	result   result
}

// judge finds the target met only if it is met against every rival.
func (r row) judge(got map[string]series) verdict {
	ours := got[r.ours.name]
	if len(r.rivals) == 0 {
		e := ours.estimate(r.figure)
		return verdict{"", e, r.metric.hold(e, r.target)}
	}
	var worst verdict
	for i, p := range r.rivals {
		e := r.ratio(ours, got[p.name])
		v := verdict{p.name, e, r.metric.hold(e, r.target)}
		if i == 0 || v.result < worst.result || v.result == worst.result && r.metric.atLeast(worst.value, v.value) {
			worst = v
		}
	}
	return worst
}

const (
	// allowedSlowdown is how much slower than another commit we may be.
	allowedSlowdown = 0.05

	// A control's interval should be this close to 1.
	controlTolerance         = 0.05
	emulatedControlTolerance = 0.10
)

// against returns the row with another commit as its only rival.
func (r row) against(commit string) row {
	r.rivals, r.target = []program{r.ours.renamed(commit)}, 1-allowedSlowdown
	if r.metric.isTime() {
		r.target = 1 + allowedSlowdown
	}
	return r
}

// within reports whether the whole interval of a ratio is that close to 1.
func (e estimate) within(tolerance float64) bool {
	return e.bounded() && e.low >= 1-tolerance && e.high <= 1+tolerance
}
