package main

// A sample is what one program did in one round. Zero stands for a figure that it doesn't give.
type sample struct {
	Rate float64 // operations a second
	P50  float64 // nanoseconds
	P99  float64 // nanoseconds
	P999 float64 // nanoseconds
	CPU  float64 // nanoseconds for each operation, in both processes

	Memory     float64 // bytes for each connection, in both processes
	Neighbours float64 // the processors' worth of time that busy processes got
}

// A metric is a figure by which a row is evaluated.
type metric int

const (
	perSecond metric = iota
	bytesPerSecond
	perCPUSecond
	neighboursShare
	memoryEach

	// The rest are times.
	timeEach
	medianLatency
	tailLatency
	farTailLatency
	cpuEach
)

func (m metric) String() string {
	return [...]string{"rate", "rate", "rate for the CPU", "CPU left to the busy", "memory for each", "time", "median", "p99", "p99.9", "CPU for each"}[m]
}

// isTime reports whether the figure is in nanoseconds, so that less is better.
func (m metric) isTime() bool { return m >= timeEach }

// atLeast reports whether a is as good as b, or better.
func (m metric) atLeast(a, b float64) bool {
	if m.isTime() {
		return a <= b
	}
	return a >= b
}

func (r row) figure(s sample) float64 {
	switch r.metric {
	case bytesPerSecond:
		return s.Rate * float64(r.size)
	case perCPUSecond:
		return per(1e9, s.CPU)
	case timeEach:
		return per(1e9, s.Rate)
	case neighboursShare:
		return s.Neighbours
	case medianLatency:
		return s.P50
	case tailLatency:
		return s.P99
	case farTailLatency:
		return s.P999
	case memoryEach:
		return s.Memory
	case cpuEach:
		return s.CPU
	}
	return s.Rate
}

// estimate is that of a figure, over the rounds that gave it.
func (s series) estimate(figure func(sample) float64) estimate {
	var values []float64
	for _, sample := range s.Samples {
		if v := figure(sample); v > 0 {
			values = append(values, v)
		}
	}
	return estimateOf(values)
}

func (s series) median(figure func(sample) float64) float64 { return s.estimate(figure).value }

// ratio is estimated from the rounds' ratios, which cancel what a round's programs
// suffered alike. A round gives one ratio however many turns it has, because
// turns share their processes and so are not independent.
func (r row) ratio(ours, theirs series) estimate {
	var ratios []float64
	for i := range min(len(ours.Samples), len(theirs.Samples)) {
		if ratio := per(r.figure(ours.Samples[i]), r.figure(theirs.Samples[i])); ratio > 0 {
			ratios = append(ratios, ratio)
		}
	}
	return estimateOf(ratios)
}
