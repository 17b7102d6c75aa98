#!/bin/sh
# Speaks as much of GoogleTest's protocol as a sweep uses.
names="Flaky Passes Overruns Races CallsBadly Leaks Fails Waits Last"
for argument; do
  case $argument in
    --gtest_list_tests) echo A.; printf '  %s\n' $names; exit ;;
    --gtest_filter=*) filter=${argument#*=} ;;
  esac
done
status=0
for name in $names; do
  case ":$filter:" in *":A.$name:"* | *":A.*:"* | ":*:" | ::) ;; *) continue ;; esac
  ending="[       OK ]"
  echo "[ RUN      ] A.$name"
  echo "@cuda launch _Z4fillPi"
  case $name in
    Overruns) echo @cuda now memcheck.global_write ;;
    Races) echo @cuda now racecheck.race_three_sites ;;
    CallsBadly) echo @cuda now memcheck.api_error ;;
    Leaks) echo @cuda leak forgetful ;;
    Fails) ending="[  FAILED  ]" status=1 ;;
    Flaky) test -e tried || { touch tried; kill -SEGV $$; } ;;
    Waits) test -e go || { touch waiting; sleep 600; } ;;
  esac
  echo "$ending A.$name (0 ms)"
done
exit $status
