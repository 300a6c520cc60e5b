package main

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// A stub is a session that does nothing but what its turn says.
type stub func() error

func (s stub) takeTurn() error        { return s() }
func (stub) finish() (outcome, error) { return outcome{Sample: sample{Rate: 1}}, nil }

func stubbed(name string, turn func(context.Context, trial) error) program {
	return program{name: name, start: func(ctx context.Context, t trial) (session, error) {
		return stub(func() error { return turn(ctx, t) }), nil
	}}
}

// logging returns a program that adds its name to the log in each turn.
func logging(log *string, name string) program {
	return stubbed(name, func(_ context.Context, t trial) error {
		*log += name + t.Build.Commit
		return nil
	})
}

func measured(ctx context.Context, s settings, rows ...row) results {
	all := results{}
	all.measure(ctx, s, rows, io.Discard)
	return all
}

func TestTurnsReverseAndRoundsRotate(t *testing.T) {
	var log string
	r := row{
		schedule: schedule{rounds: 3, time: 2, turn: 1},
		ours:     logging(&log, "a"), baselines: []program{logging(&log, "b")}, others: []program{logging(&log, "c")},
	}
	got := measured(t.Context(), settings{Peers: true}, r)
	assert.Equal(t, "abccba"+"bcaacb"+"cabbac", log)
	assert.Equal(t, rates(1, 1, 1), got[""]["c"], "a round gives one sample, however many turns it has")
}

func TestOnlyTheOtherCommitGetsItsBuild(t *testing.T) {
	var log string
	r := row{schedule: schedule{rounds: 1, time: 1}, ours: logging(&log, "a"), baselines: []program{logging(&log, "b")}}
	measured(t.Context(), settings{Control: true, Against: []build{{Commit: "'"}}}, r)
	assert.Equal(t, "aaa'b", log)
}

func TestEachCommitGetsItsOwnBuildAndTable(t *testing.T) {
	var log string
	r := row{schedule: schedule{rounds: 1, time: 1}, ours: logging(&log, "a")}
	s := settings{Against: []build{{Commit: "1"}, {Commit: "2"}}}
	got := measured(t.Context(), s, r)
	assert.Equal(t, "aa1a2", log)
	assert.Regexp(t, `(?s)slower than 1: .*slower than 2: `, report{settings: s, rows: []row{r}, results: got}.markdown())
}

func TestRoundsAreSpreadOverTheRun(t *testing.T) {
	var log string
	measured(t.Context(), settings{},
		row{name: "long", schedule: schedule{rounds: 6, time: 1}, ours: logging(&log, "a")},
		row{name: "short", schedule: schedule{rounds: 2, time: 1}, ours: logging(&log, "b")})
	assert.Equal(t, "abaaabaa", log)
}

func TestPeersWithoutATargetRunLess(t *testing.T) {
	var log string
	r := row{schedule: schedule{rounds: 18, time: 1}, ours: logging(&log, "a"), others: []program{logging(&log, "c")}}
	got := measured(t.Context(), settings{Peers: true}, r)[""]
	assert.Equal(t, 6, strings.Count(log, "c"))
	assert.Equal(t, estimate{1, 1, 1}, r.ratio(got["a"], got["c"]))
}

func TestFlagsOverruleTheSchedule(t *testing.T) {
	s := settings{Rounds: 5, Time: 900, Turn: 100}
	assert.Equal(t, plainSchedule, row{schedule: plainSchedule}.plan(settings{}))
	assert.Equal(t, schedule{plainSchedule.name, 5, 900, 100}, row{schedule: plainSchedule}.plan(s))
	assert.Equal(t, 3, row{schedule: sweepSchedule, section: sweepSection}.plan(s).turns())
	assert.Equal(t, 1, row{schedule: fakeDeviceSchedule}.plan(s).turns())
}

func TestAnRDMATurnHasALongWarmUp(t *testing.T) {
	r := row{schedule: schedule{rounds: 1, time: 80 * time.Millisecond, turn: 40 * time.Millisecond}}
	assert.Equal(t, 10*time.Millisecond, r.trial(settings{}, r.ours, 1).WarmUp)
	r.needsRDMA = true
	assert.Equal(t, rdmaWarmUp, r.trial(settings{}, r.ours, 1).WarmUp)
}

func TestOneProgramsFailureSparesTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got := measured(t.Context(), settings{}, row{
			schedule: schedule{rounds: 3, time: 2 * time.Second, turn: time.Second},
			ours:     stubbed("ours", func(ctx context.Context, _ trial) error { return ctx.Err() }),
			baselines: []program{
				stubbed("hung", func(ctx context.Context, _ trial) error { <-ctx.Done(); return ctx.Err() }),
				stubbed("barred", func(context.Context, trial) error { return errUnavailable }),
				stubbed("flaky", func(_ context.Context, t trial) error {
					if t.Round == 2 {
						return errors.New("it broke")
					}
					return nil
				}),
			},
		})[""]
		assert.Equal(t, rates(1, 1, 1), got["ours"])
		assert.Contains(t, got["hung"].Err, "no result after 1m10s")
		assert.Equal(t, series{Missing: true}, got["barred"])
		assert.Equal(t, series{Err: "it broke"}, got["flaky"])
	})
}

func TestInterruptionKeepsWholeRounds(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	got := measured(ctx, settings{}, row{schedule: schedule{rounds: 5, time: 1}, ours: stubbed("ours", func(ctx context.Context, t trial) error {
		if t.Round == 3 {
			interrupt()
		}
		return ctx.Err()
	})})
	assert.Equal(t, rates(1, 1), got[""]["ours"])
}
