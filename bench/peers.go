package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

func ucx(w workload) program {
	test := "stream_lat"
	if w.Kind == oneWay {
		test = "stream_bw"
	}
	return (&tool{
		env: []string{"UCX_TLS=sm"}, steps: 1000,
		parse: func(out string) (sample, error) { return parseUCX(out, w) },
		commands: func(host, port string, steps int) (server, client []string) {
			server = []string{"ucx_perftest", "-p", port}
			return server, slices.Concat(server, []string{
				host, "-t", test, "-s", strconv.Itoa(w.Size), "-n", strconv.Itoa(steps), "-w", "1000", "-R", "99", "-f", "-v",
			})
		},
	}).program("UCX")
}

// parseUCX reads ucx_perftest's CSV, whose latency tests count half round trips.
func parseUCX(out string, w workload) (sample, error) {
	// iterations, percentile latency, then average and overall latency, bandwidth and message rate
	v, err := numbersAfter(strings.ReplaceAll(out, ",", " "), "overall_mr", 0, 8)
	if err != nil {
		return sample{}, err
	}
	if w.Kind == oneWay {
		return sample{Rate: v[7]}, nil
	}
	return sample{Rate: v[7] / 2, P99: 2e3 * v[1]}, nil
}

// rstream's stream test sends all its messages one way and then as many back,
// so each half is our one-way workload.
func rstream(w workload, blocking bool) program {
	name, mode := "rstream, spinning", "n"
	if blocking {
		name, mode = "rstream, blocking", "b"
	}
	return (&tool{
		onRDMA: true, steps: 100,
		parse: func(out string) (sample, error) { return parseRstream(out, w) },
		commands: func(host, port string, steps int) (server, client []string) {
			iterations, count := steps, 1
			if w.Kind == oneWay {
				iterations, count = 1, steps/2
			}
			both := []string{
				"rstream", "-p", port, "-T", mode, "-S", strconv.Itoa(w.Size), "-I", strconv.Itoa(iterations), "-C", strconv.Itoa(count),
			}
			return slices.Concat(both, []string{"-b", host}), slices.Concat(both, []string{"-s", host})
		},
	}).program(name)
}

// parseRstream reads the time of a transfer, which is one message in one direction.
func parseRstream(out string, w workload) (sample, error) {
	// The columns that come before Gb/sec and usec/xfer are rounded, with suffixes.
	v, err := numbersAfter(out, "usec/xfer", 6, 2)
	if err != nil {
		return sample{}, err
	}
	if w.Kind == oneWay {
		return sample{Rate: 1e6 / v[1]}, nil
	}
	return sample{Rate: 1e6 / (2 * v[1])}, nil
}

func perftest(w workload) program {
	args := []string{"ib_send_lat"}
	if w.Kind == oneWay {
		args = []string{"ib_send_bw", "--noPeak"}
	}
	return (&tool{
		onRDMA: true, steps: 100,
		parse: func(out string) (sample, error) { return parsePerftest(out, w) },
		commands: func(host, port string, steps int) (server, client []string) {
			server = slices.Concat(args, []string{"-R", "-F", "-p", port, "-s", strconv.Itoa(w.Size), "-n", strconv.Itoa(steps)})
			return server, slices.Concat(server, []string{host})
		},
	}).program(args[0])
}

// parsePerftest reads a table whose MB are MiB, and whose latencies are half round trips.
func parsePerftest(out string, w workload) (sample, error) {
	if w.Kind == oneWay {
		v, err := numbersAfter(out, "BW average", 0, 5) // bytes, iterations, peak, average, rate
		if err != nil {
			return sample{}, err
		}
		return sample{Rate: v[3] * mib / v[0]}, nil
	}
	v, err := numbersAfter(out, "t_avg", 0, 9) // bytes, iterations, min, max, typical, mean, deviation, 99%, 99.9%
	if err != nil {
		return sample{}, err
	}
	return sample{Rate: 1e6 / (2 * v[5]), P99: 2e3 * v[7]}, nil
}

// numbersAfter finds a table's heading, and below it a line that has n numbers
// after skip other fields. Warnings may come between.
func numbersAfter(out, heading string, skip, n int) ([]float64, error) {
	_, below, _ := strings.Cut(out, heading)
	for line := range strings.Lines(below) {
		fields := strings.Fields(line)
		if len(fields) != skip+n {
			continue
		}
		var numbers []float64
		for _, field := range fields[skip:] {
			if v, err := strconv.ParseFloat(field, 64); err == nil {
				numbers = append(numbers, v)
			}
		}
		if len(numbers) == n {
			return numbers, nil
		}
	}
	return nil, fmt.Errorf("no figures under %q in: %s", heading, out)
}
