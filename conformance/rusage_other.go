//go:build !unix

package conformance

import "time"

func (s *scope) processorTime() time.Duration {
	s.skip("processor time is measured only on Unix")
	return 0
}
