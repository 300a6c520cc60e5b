//go:build !linux || !cgo

package verbs

import (
	"net/netip"
	"os"
)

const built = false

type pathRecord struct{}

func sysLoad() error                                  { return ErrNotBuilt }
func sysDevices() (map[string]handle, func(), error)  { return nil, nil, ErrNotBuilt }
func sysOpenDevice(handle) (handle, error)            { return 0, ErrNotBuilt }
func sysCloseDevice(handle) error                     { return ErrNotBuilt }
func sysContext(handle) contextInfo                   { return contextInfo{} }
func sysQueryDevice(handle) (deviceAttr, error)       { return deviceAttr{}, ErrNotBuilt }
func sysPortMTU(handle, int) (int, error)             { return 0, ErrNotBuilt }
func sysAllocPD(handle) (handle, error)               { return 0, ErrNotBuilt }
func sysDeallocPD(handle) error                       { return ErrNotBuilt }
func sysRegister(handle, *MR, Access) (handle, error) { return 0, ErrNotBuilt }
func sysDeregister(handle) error                      { return ErrNotBuilt }
func sysCreateChannel(handle) (handle, int, error)    { return 0, 0, ErrNotBuilt }
func sysDestroyChannel(handle) error                  { return ErrNotBuilt }
func sysCQEvents(handle, []uint64) (int, error)       { return 0, ErrNotBuilt }
func sysAsyncEvent(handle) (AsyncEvent, error)        { return AsyncEvent{}, ErrNotBuilt }
func sysDestroyCQ(handle) error                       { return ErrNotBuilt }
func sysClearQP(handle)                               {}
func sysDestroyQP(handle) error                       { return ErrNotBuilt }
func sysPostSend(handle, []SendRequest) error         { return ErrNotBuilt }
func sysPostRecv(handle, []RecvRequest) error         { return ErrNotBuilt }
func sysPoll(handle, []Completion) int                { return -1 }
func sysPollOrArm(handle, []Completion, *int32) int   { return -1 }
func sysArm(handle) error                             { return ErrNotBuilt }

func sysCreateCQ(_, _ handle, _, _ int, _ uint64) (handle, error) { return 0, ErrNotBuilt }

func sysCreateQP(_, _, _ handle, _ uint64, _ QPConfig, _ int) (handle, int, error) {
	return 0, 0, ErrNotBuilt
}

func sysCreateManager() (handle, int, error)                    { return 0, 0, ErrNotBuilt }
func sysDestroyManager(handle)                                  {}
func sysCMEvent(handle) (cmEvent, error)                        { return cmEvent{}, ErrNotBuilt }
func sysAckCMEvent(handle)                                      {}
func sysCreateID(handle) (handle, error)                        { return 0, ErrNotBuilt }
func sysDestroyID(handle) error                                 { return ErrNotBuilt }
func sysMigrateID(_, _ handle) error                            { return ErrNotBuilt }
func sysID(handle) idInfo                                       { return idInfo{} }
func sysPathMTU(pathRecord) int                                 { return 0 }
func sysSetPath(handle, pathRecord, uint8) error                { return ErrNotBuilt }
func sysSetTOS(handle, uint8) error                             { return ErrNotBuilt }
func sysSetAckTimeout(handle, uint8) error                      { return ErrNotBuilt }
func sysBind(handle, netip.AddrPort, bool) error                { return ErrNotBuilt }
func sysListen(handle, int) error                               { return ErrNotBuilt }
func sysResolveAddr(_ handle, _, _ netip.AddrPort, _ int) error { return ErrNotBuilt }
func sysResolveRoute(handle, int) error                         { return ErrNotBuilt }
func sysHandshake(handle, bool, ConnParams, readDepths) error   { return ErrNotBuilt }
func sysReject(handle, []byte) error                            { return ErrNotBuilt }
func sysNotify(handle) error                                    { return ErrNotBuilt }
func sysDisconnect(handle) error                                { return ErrNotBuilt }

func sysPollable(int) (*os.File, error) { return nil, ErrNotBuilt }
func sysCloseFD(int) error              { return ErrNotBuilt }
func sysFileID(int) (fileID, error)     { return fileID{}, ErrNotBuilt }
func sysReplaceWithNull(...int) error   { return ErrNotBuilt }
func sysLockLimit() (uint64, bool)      { return 0, false }
func sysIdentityChanged() bool          { return false }
