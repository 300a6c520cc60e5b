package peers

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A site is a table, and hosts that lose every request until they are back.
type site struct {
	Table
	start time.Time

	probes        sync.Mutex
	back          bool
	at            []int // the second at which each probe began
	running, most int
}

func inSite(t *testing.T, test func(t *testing.T, s *site)) {
	synctest.Test(t, func(t *testing.T) {
		defer time.Sleep(2 * forgetAfter) // so that the last probe ends
		test(t, &site{start: time.Now()})
	})
}

func (s *site) probe(_ uint16, wait time.Duration) error {
	s.probes.Lock()
	defer s.probes.Unlock()
	if s.at = append(s.at, int(time.Since(s.start).Seconds())); s.back {
		return nil
	}
	s.running++
	s.most = max(s.most, s.running)
	s.probes.Unlock()
	time.Sleep(wait)
	s.probes.Lock()
	s.running--
	return errSilent
}

func (s *site) setBack() {
	s.probes.Lock()
	defer s.probes.Unlock()
	s.back = true
}

func (s *site) probed() (at []int, most int) {
	synctest.Wait()
	s.probes.Lock()
	defer s.probes.Unlock()
	return s.at, s.most
}

// gaveUp returns a dial that has just given up.
func (s *site) gaveUp(waited time.Duration) Unanswered {
	return Unanswered{Port: port, Start: time.Now().Add(-waited), Waited: waited, Failure: errSilent, Probe: s.probe}
}

// dial reports whether a dial was let through, to wait in vain.
func (s *site) dial(timeout time.Duration) (slow bool) {
	if s.Failure(peer, port) != nil {
		return false
	}
	timeout = min(timeout, s.Wait(peer))
	time.Sleep(timeout)
	s.Silent(peer, s.gaveUp(timeout))
	return true
}

func TestASilentHostCostsOneOrTwoSlowDials(t *testing.T) {
	for timeout, want := range map[time.Duration]int{20 * time.Millisecond: 2, 2 * time.Second: 2, time.Minute: 1} {
		inSite(t, func(t *testing.T, s *site) {
			s.Answered(peer)
			slow := 0
			for range 3000 {
				if time.Sleep(20 * time.Millisecond); s.dial(timeout) {
					slow++
				}
			}
			assert.Equal(t, want, slow, timeout)
		})
	}
}

func TestABurstDemotesNoHost(t *testing.T) {
	inSite(t, func(t *testing.T, s *site) {
		s.Answered(peer)
		for range 3 {
			for range 100 {
				time.Sleep(time.Millisecond)
				s.Silent(peer, s.gaveUp(200*time.Millisecond))
			}
			require.NoError(t, s.Failure(peer, port))
			s.Answered(peer)
			s.Silent(peer, s.gaveUp(knownWait))
			require.NoError(t, s.Failure(peer, port), "it answered another dial meanwhile")
			time.Sleep(time.Second)
		}
	})
}

func TestADialInAHurryDemotesNoHostUntilTheProbesHaveTakenItsWait(t *testing.T) {
	for wait, known := range map[time.Duration]bool{firstWait: false, knownWait: true} {
		inSite(t, func(t *testing.T, s *site) {
			if known {
				s.Answered(peer)
			}
			s.dial(100 * time.Millisecond)
			s.dial(time.Millisecond)
			time.Sleep(wait)
			require.NoError(t, s.Failure(peer, port))
			time.Sleep(probeWait)
			assert.ErrorIs(t, s.Failure(peer, port), errSilent)
		})
	}
}

func TestAHostThatIsAskedAboutIsSoonUsedAgain(t *testing.T) {
	for within, known := range map[time.Duration]bool{2100 * time.Millisecond: true, 8100 * time.Millisecond: false} {
		for outage := time.Second; outage < time.Hour; outage = outage*3 + 700*time.Millisecond {
			for _, moved := range []bool{false, true} {
				inSite(t, func(t *testing.T, s *site) {
					if known {
						s.Answered(peer)
					}
					s.dial(time.Minute)
					start := time.Now()
					time.AfterFunc(outage, s.setBack)
					if moved {
						require.NoError(t, s.AwaitAnswer(t.Context(), peer, port))
					}
					for !moved && s.Failure(peer, port) != nil {
						time.Sleep(100 * time.Millisecond)
					}
					assert.WithinRange(t, time.Now(), start.Add(outage), start.Add(outage+within))
				})
			}
		}
	}
}

func TestProbesBackOffAndStopWhenNobodyAsks(t *testing.T) {
	inSite(t, func(t *testing.T, s *site) {
		s.Silent(peer, s.gaveUp(firstWait))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, s.AwaitAnswer(ctx, peer, port), context.DeadlineExceeded)
		time.Sleep(time.Hour)
		at, _ := s.probed()
		assert.Equal(t, []int{0, 2, 4, 8, 16, 32, 64, 124, 184, 244, 304, 364, 424, 484, 544}, at)
		assert.NoError(t, s.Failure(peer, port))
	})
}

func TestADistantHostIsProbedOnlyForADial(t *testing.T) {
	inSite(t, func(t *testing.T, s *site) {
		s.Distant(peer, s.gaveUp(0))
		for range 200 {
			time.Sleep(time.Second - time.Millisecond)
			require.ErrorIs(t, s.Failure(peer, port), errSilent)
		}
		time.Sleep(time.Hour)
		at, _ := s.probed()
		assert.Equal(t, []int{0, 2, 5, 10, 19, 36, 69, 130, 191}, at)

		s.setBack()
		require.ErrorIs(t, s.Failure(peer, port), errSilent)
		synctest.Wait()
		s.Distant(peer, s.gaveUp(0)) // from a dial that looked just before the answer
		assert.NoError(t, s.Failure(peer, port))
	})
}

func TestOneStoppedProgramDoesNotKeepItsHostSilent(t *testing.T) {
	inSite(t, func(t *testing.T, s *site) {
		d := s.gaveUp(firstWait)
		d.Probe = func(probed uint16, _ time.Duration) error {
			if probed == port {
				return errSilent
			}
			return nil
		}
		s.Silent(peer, d)
		const healthy = 443
		require.ErrorIs(t, s.Failure(peer, healthy), errSilent)
		time.Sleep(2 * firstInterval)
		assert.NoError(t, s.Failure(peer, healthy))
	})
}

func TestTheTableAndItsProbesAreBounded(t *testing.T) {
	for want, record := range map[int]func(*Table, Key, Unanswered){maxProbes: (*Table).Silent, maxDistantProbes: (*Table).Distant} {
		inSite(t, func(t *testing.T, s *site) {
			s.Answered(peer)
			for k, i := peer, 0; i < 3*maxEntries; i++ {
				k.Host = k.Host.Next()
				record(&s.Table, k, s.gaveUp(firstWait))
			}
			assert.True(t, s.Known(peer), "a host that has answered made room for one that has not")
			_, most := s.probed()
			assert.Equal(t, want, most)
			s.setBack()
			s.mu.Lock()
			defer s.mu.Unlock()
			assert.Len(t, s.entries, maxEntries)
		})
	}
}
