package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParsers(t *testing.T) {
	const (
		ucxOut = "iterations,99.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n" +
			"[1.2] [host:3 :0] ucp_worker.c:9 UCX WARN odd\n" +
			"2000,0.400,0.210,0.250,290.64,244.14,4761905,4000000\n"
		rstreamOut = "name      bytes   xfers   iters   total       time     Gb/sec    usec/xfer\n" +
			"custom    64      1       200     25k         0.05s      0.01     125.00\n"
		latencyOut = " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] \n" +
			" 64      200          47.77          1910.85      76.41    \t       125.00      \t255.80 \t\t1800.00 \t\t1910.85\n"
		bandwidthOut = " #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]\n" +
			" 65536      200              0.00               50.00  \t\t   0.000800\n"
	)
	for name, c := range map[string]struct {
		parse func(string, workload) (sample, error)
		out   string
		w     workload
		want  sample
	}{
		"UCX latency":    {parseUCX, ucxOut, smallTrips, sample{Rate: 2e6, P99: 800}},
		"UCX stream":     {parseUCX, ucxOut, smallWrites, sample{Rate: 4e6}},
		"rstream trips":  {parseRstream, rstreamOut, smallTrips, sample{Rate: 4000}},
		"rstream stream": {parseRstream, rstreamOut, smallWrites, sample{Rate: 8000}},
		"ib_send_lat":    {parsePerftest, latencyOut, smallTrips, sample{Rate: 4000, P99: 3.6e6}},
		"ib_send_bw":     {parsePerftest, bandwidthOut, largeWrites, sample{Rate: 800}},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := c.parse(c.out, c.w)
			require.NoError(t, err)
			assert.Equal(t, c.want, got)

			for _, bad := range []string{"", "PASS\n", c.out[:len(c.out)-25]} {
				_, err = c.parse(bad, c.w)
				assert.Error(t, err, "%q", bad)
			}
		})
	}
}

func TestTheFakeCardsTimeIsTheRest(t *testing.T) {
	got, err := parseOwnCPU("BenchmarkFakeCardOwnCPU-2   \t 1000\t 350.0 ns/op\t 250.0 own-ns/op\nPASS\n")
	require.NoError(t, err)
	assert.Equal(t, outcome{Sample: sample{Rate: 4e6, CPU: 250}, Paired: sample{Rate: 1e7, CPU: 100}}, got)
	for _, bad := range []string{"PASS\n", "350.0 ns/op", "250.0 own-ns/op"} {
		_, err = parseOwnCPU(bad)
		assert.Error(t, err, bad)
	}
}

func FuzzParsers(f *testing.F) {
	f.Add("t_avg BW average usec/xfer overall_mr\n1 2 3 4 5 6 7 8\n1 own-ns/op")
	f.Fuzz(func(t *testing.T, out string) {
		for _, parse := range []func(string, workload) (sample, error){parseUCX, parseRstream, parsePerftest} {
			for _, w := range []workload{smallTrips, smallWrites} {
				if s, err := parse(out, w); err != nil {
					assert.Zero(t, s)
				}
			}
		}
		if s, err := parseOwnCPU(out); err == nil {
			assert.Positive(t, s.Sample.CPU)
		}
	})
}
