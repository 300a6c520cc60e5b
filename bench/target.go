package main

// A result says how an estimate compares with a target. The values are in order from
// worst to best.
type result int

const (
	unknown   result = iota // there is no figure
	missed                  // the whole interval is short of the target
	undecided               // the interval spans it
	met                     // the whole interval is past it
)

func (r result) String() string { return [...]string{"unknown", "MISSED", "undecided", "met"}[r] }

func (m metric) compare(e estimate, target float64) result {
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

// ahead is the target of a row that has to beat its baseline. A tie misses it.
const ahead = 1 + 1e-9

// An evaluation is the comparison of a row's figures with its target.
type evaluation struct {
	baseline string // the one that we do worst against
	estimate        // what the target applies to
	result   result
}

// evaluate finds the target met only if it is met against every baseline.
func (r row) evaluate(got map[string]series) evaluation {
	ours := got[r.ours.name]
	var worst evaluation
	for i, p := range r.baselines {
		e := r.ratio(ours, got[p.name])
		v := evaluation{p.name, e, r.metric.compare(e, r.target)}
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

// against returns the row with another commit as its only baseline.
func (r row) against(commit string) row {
	r.baselines, r.target = []program{r.ours.renamed(commit)}, 1-allowedSlowdown
	if r.metric.isTime() {
		r.target = 1 + allowedSlowdown
	}
	return r
}

// within reports whether the whole interval of a ratio is that close to 1.
func (e estimate) within(tolerance float64) bool {
	return e.bounded() && e.low >= 1-tolerance && e.high <= 1+tolerance
}
